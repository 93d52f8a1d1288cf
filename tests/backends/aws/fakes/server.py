"""One address for all of AWS: moto behind a lock, and our own fakes where it is too lenient."""

import io
import json
import logging
import re
import threading
import traceback
from collections import Counter, defaultdict
from copy import copy
from functools import cache, partial

import boto3
import botocore.session
from botocore import xform_name
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

TARGETS = {
    "SageMaker": "sagemaker",
    "AmazonAthena": "athena",
    "Firehose_20150804": "firehose",
    "Logs_20140328": "logs",
}
# Python's re lacks Unicode classes; these are close enough.
_CLASSES = {r"\p{L}": r"\w", r"\p{N}": r"\d", r"\p{Z}": r"\s"}


class AwsError(Exception):
    def __init__(self, code, message="", status=400):
        self.code, self.message, self.status = code, message or code, status


class FakeAws:
    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._moto_lock = DomainDispatcherApplication(create_backend_app), threading.Lock()
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"
        self.client = cache(self._new_client)
        self.policies = None  # those of fakes/iam.py, if they are to be enforced
        self.services, self.calls, self.bugs, self._faults = {}, [], [], defaultdict(list)
        self.signatures, self.fetched = set(), Counter()  # bytes that others than the fakes got, by address
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()

    def reset(self, **services):
        self.services, self.policies = services, None
        for record in (self.calls, self.bugs, self._faults, self.signatures, self.fetched):
            record.clear()

    def acting_as(self, role):
        """The same AWS, with clients that sign as a role or policy of the template."""
        view = copy(self)
        view.client = partial(self.client, key=role)
        return view

    def fail(self, operation, code, times=1, status=400, message=""):
        """Answer the next calls of an operation with an error."""
        self._faults[operation] += [AwsError(code, message, status)] * times

    def requests(self, operation):
        return [request for name, request in self.calls if name == operation]

    def read(self, url):
        bucket, _, key = url.removeprefix("s3://").partition("/")
        return self.client("s3").get_object(Bucket=bucket, Key=key)["Body"].read()

    def write(self, url, content):
        bucket, _, key = url.removeprefix("s3://").partition("/")
        self.client("s3").put_object(Bucket=bucket, Key=key, Body=content)

    def under(self, url):
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        pages = self.client("s3").get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [f"s3://{bucket}/{key}" for key in pages.search("Contents[].Key") if key]

    def _new_client(self, service, key="testing"):
        return boto3.Session(key, "testing").client(service, endpoint_url=self.url)

    def _answer(self, environ, start_response):
        request = Request(environ)
        body = request.get_data()
        environ |= {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        if signed := re.search(
            r"Credential=(\w+)/\d+/([\w-]+)/(\w+)", request.headers.get("Authorization", "")
        ):
            self.signatures.add(signed.groups())
        try:
            if self.policies and not self.policies.allow(signed[1], signed[3], request, body):
                raise AwsError("AccessDenied" if signed[3] == "s3" else "AccessDeniedException", status=403)
            response = self._ours(request, body)
        except AwsError as error:
            response = _error(error, xml=signed[3] in ("s3", "monitoring") and "json" not in request.mimetype)
        except Exception:  # noqa: BLE001 - the fixture fails the test with it
            self.bugs.append(traceback.format_exc())
            response = _error(AwsError("BugInTheFake"), xml=False)
        if response is None:
            with self._moto_lock:  # its conditional writes are not atomic
                response = Response.from_app(self._moto, environ, buffered=True)
        if request.method == "GET" and not request.args and "aiobotocore" in request.user_agent.string:
            self.fetched[f"s3:/{request.path}"] += len(response.get_data())
        return response(environ, start_response)

    def _ours(self, request, body):
        target, _, operation = request.headers.get("X-Amz-Target", "").partition(".")
        invoked = re.fullmatch(r"/endpoints/([^/]+)/invocations", request.path)
        if invoked or request.method == "PUT":
            operation = "InvokeEndpoint" if invoked else "PutObject"
        if self._faults[operation]:
            raise self._faults[operation].pop(0)
        if invoked:
            return Response(self.services["sagemaker"].invoke(invoked[1], body))
        if not (service := TARGETS.get(target)):
            return None
        arguments = json.loads(body)
        self.calls.append((operation, arguments))
        _check(_model(service).operation_model(operation).input_shape, arguments, operation)
        if service == "firehose" and operation != "PutRecordBatch":
            return None
        answer = getattr(self.services[service], xform_name(operation))(**arguments)
        return Response(json.dumps(answer or {}), mimetype="application/x-amz-json-1.1")


@cache
def _model(service):
    return botocore.session.get_session().get_service_model(service)


def _error(error, xml):
    if xml:
        return Response(
            f"<Error><Code>{error.code}</Code><Message>{error.message}</Message></Error>", error.status
        )
    return Response(json.dumps({"__type": error.code, "message": error.message}), error.status)


def _check(shape, value, where):
    """The limits, patterns and choices that botocore knows of and does not enforce."""
    rules = shape.metadata
    size = (
        value if isinstance(value, int | float) else len(value) * (0.75 if shape.type_name == "blob" else 1)
    )
    pattern = rules.get("pattern")
    for theirs, ours in _CLASSES.items():
        pattern = pattern and pattern.replace(theirs, ours)
    if (
        not rules.get("min", size) <= size <= rules.get("max", size)
        or (pattern and not re.fullmatch(pattern, value))
        or value not in rules.get("enum", [value])
    ):
        raise AwsError(
            "ValidationException", f"Value {str(value)[:80]!r} at '{where}' failed to satisfy constraint"
        )
    if shape.type_name == "structure":
        for name, member in value.items():
            _check(shape.members[name], member, name)
    elif shape.type_name == "list":
        for member in value:
            _check(shape.member, member, where)
    elif shape.type_name == "map":
        for key, member in value.items():
            _check(shape.key, key, where), _check(shape.value, member, where)
