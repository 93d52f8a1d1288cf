"""The policies of include/aws/stack.yaml, enforced. A request's access key names its role or policy there."""

import json
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from urllib.parse import parse_qs
from xml.etree import ElementTree

from cfnlint.decode import cfn_yaml

TEMPLATE = Path(__file__).parents[4] / "include" / "aws" / "stack.yaml"
REGION, ACCOUNT = "us-east-1", "123456789012"
# By method, whether the request is about an object, and its subresource.
_S3_ACTIONS = {
    ("GET", False, ""): "ListBucket",
    ("GET", False, "location"): "GetBucketLocation",
    ("GET", False, "uploads"): "ListBucketMultipartUploads",
    ("GET", False, "versioning"): "GetBucketVersioning",
    ("GET", False, "versions"): "ListBucketVersions",
    ("GET", True, ""): "GetObject",
    ("GET", True, "uploadId"): "ListMultipartUploadParts",
    ("GET", True, "versionId"): "GetObjectVersion",
    ("PUT", False, ""): "CreateBucket",
    ("PUT", True, ""): "PutObject",
    ("PUT", True, "uploadId"): "PutObject",
    ("POST", True, "uploads"): "PutObject",
    ("POST", True, "uploadId"): "PutObject",
    ("DELETE", True, ""): "DeleteObject",
    ("DELETE", True, "uploadId"): "AbortMultipartUpload",
    ("DELETE", True, "versionId"): "DeleteObjectVersion",
}
_PAGING = {"list-type", "prefix", "delimiter", "encoding-type", "max-keys", "start-after", "partNumber"}
_PAGING |= {"continuation-token", "key-marker", "version-id-marker"}
_NAMED_BY = {
    "TableName": "table",
    "DeliveryStreamName": "deliverystream",
    "TrainingJobName": "training-job",
    "EndpointName": "endpoint",
    "EndpointConfigName": "endpoint-config",
    "ModelName": "model",
    "WorkGroup": "workgroup",
}


def arn(service, resource):
    return f"arn:aws:{service}:{REGION}:{ACCOUNT}:{resource}"


def role_arn(role):
    return f"arn:aws:iam::{ACCOUNT}:role/{role}"


class Policies:
    """The template as deployed for an experiment whose bucket, table and streams share its name."""

    def __init__(self, name):
        self.resources, self.denied = cfn_yaml.load(TEMPLATE)["Resources"], []
        self.workgroup = f"banditflow-{name}"
        self._values = {
            "AWS::Partition": "aws",
            "AWS::Region": REGION,
            "AWS::AccountId": ACCOUNT,
            "Experiment": name,
            "Bucket.Arn": f"arn:aws:s3:::{name}",
            "Table.Arn": arn("dynamodb", f"table/{name}"),
            "StickyTable.Arn": arn("dynamodb", f"table/{name}-sticky"),
            "DecisionStream.Arn": arn("firehose", f"deliverystream/{name}-decisions"),
            "RewardStream.Arn": arn("firehose", f"deliverystream/{name}-rewards"),
            "Repository.Arn": arn("ecr", f"repository/{name}"),
            "Database": name.replace("-", "_"),
            "Workgroup": self.workgroup,
            **{f"{role}.Arn": role_arn(role) for role in ("JobRole", "ServerRole")},
        }

    def allow(self, principal, service, request, body):
        """Any key that the template does not name is an administrator's."""
        if principal not in self.resources:
            return True
        needed = _of_s3(request, body) if service == "s3" else self._of_api(service, request, body)
        refused = [
            (principal, action, resource)
            for action, resource, context in needed
            if not any(self._grants(rule, action, resource, context) for rule in self._statements(principal))
        ]
        self.denied += refused
        return not refused

    def _statements(self, name) -> Iterator[dict]:
        properties = self.resources[name]["Properties"]
        for policy in properties.get("Policies", [properties]):
            yield from policy["PolicyDocument"]["Statement"]
        for attached in properties.get("ManagedPolicyArns", []):
            yield from self._statements(attached["Ref"])

    def _grants(self, statement, action, resource, context):
        assert statement["Effect"] == "Allow" and statement.keys() <= {
            "Effect",
            "Action",
            "Resource",
            "Condition",
        }
        tests = {"StringEquals": str.__eq__, "StringLike": fnmatchcase}
        return (
            any(fnmatchcase(action, pattern) for pattern in self._texts(statement["Action"]))
            and any(fnmatchcase(resource, pattern) for pattern in self._texts(statement["Resource"]))
            and all(
                key in context and any(tests[test](context[key], value) for value in self._texts(values))
                for test, keys in statement.get("Condition", {}).items()
                for key, values in keys.items()
            )
        )

    def _texts(self, template):
        match template:
            case list():
                return [text for item in template for text in self._texts(item)]
            case {"Fn::GetAtt": parts}:
                return [self._values[".".join(parts)]]
            case {"Fn::Sub": text}:
                return [re.sub(r"\$\{(.*?)\}", lambda match: self._values[match[1]], text)]
        return [str(template)]

    def _of_api(self, service, request, body):
        """Each action that the request needs, with its resource and the keys that conditions may test."""
        if invoked := re.fullmatch(r"/endpoints/([^/]+)/invocations", request.path):
            return [("sagemaker:InvokeEndpoint", arn(service, f"endpoint/{invoked[1]}"), {})]
        if service == "monitoring":
            return [_of_cloudwatch(request, body)]
        action, fields = f"{service}:{request.headers['X-Amz-Target'].partition('.')[2]}", json.loads(body)
        resources = [f"{kind}/{fields[key]}" for key, kind in _NAMED_BY.items() if key in fields]
        if "QueryExecutionId" in fields:  # a query could have started in no other workgroup
            resources = [f"workgroup/{self.workgroup}"]
        elif "RequestItems" in fields:
            resources = [f"table/{table}" for table in fields["RequestItems"]]
        elif "IndexName" in fields:
            resources = [f"table/{fields['TableName']}/index/{fields['IndexName']}"]
        elif service == "glue":
            database, table = fields["DatabaseName"], fields.get("TableInput", fields)["Name"]
            resources = ["catalog", f"database/{database}", f"table/{database}/{table}"]
        elif service == "logs":
            resources = [f"log-group:{fields['logGroupName']}:log-stream:{fields.get('logStreamName', '')}"]
        needed = [(action, arn(service, resource), {}) for resource in resources or ["*"]]
        if fields.get("Tags"):
            needed.append(("sagemaker:AddTags", needed[0][1], {}))
        if role := fields.get("RoleArn") or fields.get("ExecutionRoleArn"):
            needed.append(("iam:PassRole", role, {"iam:PassedToService": f"{service}.amazonaws.com"}))
        return needed


def _of_cloudwatch(request, body):
    if target := request.headers.get("X-Amz-Target"):
        operation, namespace = target.partition(".")[2], json.loads(body)["Namespace"]
    else:
        fields = parse_qs(body.decode())
        [operation], [namespace] = fields["Action"], fields["Namespace"]
    return f"cloudwatch:{operation}", "*", {"cloudwatch:namespace": namespace}


def _of_s3(request, body):
    bucket, _, key = request.path.lstrip("/").partition("/")
    subresource, place = "&".join(request.args.keys() - _PAGING), f"arn:aws:s3:::{bucket}"
    if subresource == "delete":
        return [
            (
                "s3:DeleteObjectVersion" if item.findtext("{*}VersionId") else "s3:DeleteObject",
                f"{place}/{item.findtext('{*}Key')}",
                {},
            )
            for item in ElementTree.fromstring(body).findall("{*}Object")
        ]
    action = _S3_ACTIONS[request.method.replace("HEAD", "GET"), bool(key), subresource]
    context = {"s3:prefix": request.args["prefix"]} if "prefix" in request.args else {}
    return [(f"s3:{action}", f"{place}/{key}" if key else place, context)]
