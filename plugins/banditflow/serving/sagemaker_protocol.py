"""The bodies of /invocations: the protocol of the SageMaker RL orchestrator's endpoint."""

import csv
import io
import os
import re
import uuid
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from banditflow.serving.log_lines import Line, slate_fields
from banditflow.serving.requests import MAX_BODY_BYTES, DecisionRequest, RequestError, parse_json, validated
from banditflow.store.rows import sample_prob
from banditflow.tables.repeated_keys import expand

JSON, JSON_LINES, CSV = "application/json", "application/jsonlines", "text/csv"
MAX_LINES = 100_000
MAX_TRANSFORM_MB = 100  # SageMaker's limit on all payloads under way
_WEIGHT = re.compile(r";\s*q=([01](\.[0-9]*)?)")  # of a media type in the header Accept
_LINE_BREAK = re.compile(r"[\r\n]")


def request_of(body: dict[str, Any], place: str = "") -> DecisionRequest:
    """Return a body as a request. A new event id is an integer, as this protocol's clients expect."""
    request = validated(DecisionRequest, body, place)
    if request.event_id is None:
        request.event_id = uuid.uuid4().int
    return request


def answer_of(request: DecisionRequest, line: Line) -> dict[str, Any]:
    """Return the answer to a request for an action."""
    return {
        "action": line["action"],
        "action_prob": line["action_prob"],
        "event_id": request.event_id,
        "timestamp": int(line["timestamp"]),
        "sample_prob": sample_prob(line.get("repeat_of") or line["event_id"]),
        "model_id": line["model_id"],
    } | slate_fields(request, line)


def execution_parameters() -> dict[str, Any]:
    """Return the limits for Batch Transform. It fills each payload with lines, so it gets a small one."""
    megabytes = 1 if _in_batch_transform() else MAX_BODY_BYTES // 2**20
    return {
        "MaxConcurrentTransforms": min(os.cpu_count() or 1, MAX_TRANSFORM_MB // megabytes),
        "BatchStrategy": "MULTI_RECORD",
        "MaxPayloadInMB": megabytes,
    }


def answer_type(accept: str, content_type: str) -> str:
    """Return the type that Accept prefers: the batch's if any will do, and CSV if it names none of ours."""
    if not accept.strip():
        return JSON_LINES
    weights = {}
    for choice in accept.lower().split(","):
        weight = _WEIGHT.search(choice)
        weights[choice.partition(";")[0].strip()] = float(weight[1]) if weight else 1

    def rank(kind: str) -> tuple[float, int]:
        """Return a type's weight, and how specific the pattern is that gives it."""
        for wildcards, pattern in enumerate((kind, f"{kind.partition('/')[0]}/*", "*/*")):
            if pattern in weights:
                return weights[pattern], -wildcards
        return 0, 0

    best = max((content_type, JSON_LINES, JSON, CSV, "application/jsonl", "application/x-ndjson"), key=rank)
    return best if rank(best)[0] else CSV


def read_batch(content: bytes, content_type: str) -> dict[int, tuple[dict[str, Any], DecisionRequest]]:
    """Return each line's body and request, by line number. A JSON line is an observation or a request."""
    if count_lines(content) > MAX_LINES:
        raise RequestError(
            f"The batch is too long: send at most {MAX_LINES:,} lines. "
            "In Batch Transform, lower MaxPayloadInMB, or split the files.",
            413,
        )
    read = _parse_csv_line if content_type == CSV else parse_json
    requests = {}
    for number, text in enumerate(content.split(b"\n"), 1):
        if text.strip():
            value = read(text.removesuffix(b"\r"), f"Line {number}")
            body = value if isinstance(value, dict) else {"observation": expand(value)}
            body.pop("request_type", None)
            requests[number] = body, request_of(body, f"Line {number}: ")
    return requests


def count_lines(content: bytes) -> int:
    """Return the number of lines, of which the last may lack its newline."""
    return content.count(b"\n") + (not content.endswith(b"\n"))


def write_batch(answers: Mapping[int, dict[str, Any]], line_count: int, kind: str) -> bytes:
    """Return the answers as lines. Batch Transform pairs lines by position, so blank lines stay."""
    write = _format_csv_line if kind == CSV else to_json
    written = b"\n".join(write(answers[n]) if n in answers else b"" for n in range(1, line_count + 1))
    # Batch Transform puts answers end to end, while the old endpoint's clients expect no last newline.
    ends_with_blank_line = line_count not in answers
    return written + b"\n" if _in_batch_transform() or ends_with_blank_line else written


def _in_batch_transform() -> bool:
    return os.environ.get("SAGEMAKER_BATCH") == "true"


def _format_csv_line(answer: dict[str, Any]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(
        to_json(value).decode()
        if key in ("slate", "passed_over") or _LINE_BREAK.search(str(value))
        else value
        for key, value in answer.items()
        if key != "ignored"
    )
    return text.getvalue().encode()


def _parse_csv_line(text: bytes, place: str) -> list[float | None]:
    numbers: list[float | None] = []
    for cell in text.removeprefix(b"\xef\xbb\xbf").split(b","):
        try:
            numbers.append(float(cell.strip(b'" ')) if cell.strip() else None)
        except ValueError:
            raise RequestError(
                f"{place}: value {len(numbers) + 1} is {cell[:80].decode(errors='replace')!r}. "
                "Send numbers, separated by commas and without a header."
            ) from None
    return numbers
