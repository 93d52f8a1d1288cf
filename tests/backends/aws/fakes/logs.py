"""CloudWatch Logs at its least helpful: every other page is empty, and the rest are short."""

from tests.backends.aws.fakes.server import AwsError

PAGE = 7


class Logs:
    def __init__(self):
        self.groups = {}

    def describe_log_streams(self, logGroupName, limit, logStreamNamePrefix="", nextToken=None, **sorting):
        if logGroupName not in self.groups:
            raise AwsError("ResourceNotFoundException", "The specified log group does not exist.")
        if not nextToken:
            return {"logStreams": [], "nextToken": "more"}
        names = [name for name in self.groups[logGroupName] if name.startswith(logStreamNamePrefix)]
        names = names if sorting.get("orderBy") == "LastEventTime" else sorted(names)
        names = names[::-1] if sorting.get("descending") else names
        return {"logStreams": [{"logStreamName": name} for name in names[:limit]]}

    def get_log_events(self, logGroupName, logStreamName, limit, nextToken=None):
        lines = self.groups[logGroupName][logStreamName]
        kind, _, end = (nextToken or f"empty/{len(lines)}").partition("/")
        start = int(end) if kind == "empty" else max(int(end) - min(limit, PAGE), 0)
        return {
            "events": [{"message": line} for line in lines[start : int(end)]],
            "nextBackwardToken": f"{'full' if kind == 'empty' and start else 'empty'}/{start}",
            "nextForwardToken": "forward",
        }
