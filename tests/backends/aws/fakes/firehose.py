"""PutRecordBatch with the limits and partial failures that moto lacks. It delivers at once."""

import base64
import gzip
import math
import uuid

from banditflow.times import now
from tests.backends.aws.fakes.server import AwsError


class Firehose:
    def __init__(self, aws):
        self._aws = aws
        self.refuses = lambda position: False
        self.clock = now
        self.allowance = math.inf  # the bytes that the stream's quota still admits

    def put_record_batch(self, DeliveryStreamName, Records):
        client, records = (
            self._aws.client("firehose"),
            [base64.b64decode(record["Data"]) for record in Records],
        )
        if sum(map(len, records)) > 4 * 2**20:
            raise AwsError("InvalidArgumentException", "Records size exceeds 4 MB limit")
        try:
            stream = client.describe_delivery_stream(DeliveryStreamName=DeliveryStreamName)
        except client.exceptions.ResourceNotFoundException:
            raise AwsError("ResourceNotFoundException", f"Firehose {DeliveryStreamName} not found") from None
        target = stream["DeliveryStreamDescription"]["Destinations"][0]["ExtendedS3DestinationDescription"]
        refused = [self.refuses(place) or self._throttles(record) for place, record in enumerate(records)]
        if taken := b"".join(record for record, no in zip(records, refused, strict=True) if not no):
            folder = (
                f"s3://{target['BucketARN'].rpartition(':')[2]}/{target['Prefix']}{self.clock():%Y/%m/%d/%H}"
            )
            self._aws.acting_as("FirehoseRole").write(
                f"{folder}/{DeliveryStreamName}-1-{uuid.uuid4()}.gz", gzip.compress(taken)
            )
        return {
            "FailedPutCount": sum(refused),
            "RequestResponses": [
                {"ErrorCode": "ServiceUnavailableException"} if no else {"RecordId": "1"} for no in refused
            ],
        }

    def _throttles(self, record):
        over = len(record) > self.allowance
        self.allowance -= 0 if over else len(record)
        return over
