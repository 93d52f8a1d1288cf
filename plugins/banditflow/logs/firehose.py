"""Send log lines to a Firehose stream, within its limits."""

import random
from collections.abc import Callable, Iterable
from time import sleep

from banditflow.storage.batching import batched_by_size
from banditflow.storage.session import Session, as_config_error

MAX_RECORD_BYTES = 1000 * 1024
MAX_CALL_BYTES = 4_000_000
MAX_CALL_RECORDS = 500
# Firehose bills each record in steps of 5 KB, so lines share records.
PACKED_BYTES = 50 * 1024
# Quotas are by the second, so a stream that refuses every record after all of these is not merely busy.
BACKOFF_SECONDS = (0.1, 0.2, 0.4, 0.8, 1.6)


def put_lines(
    session: Session, stream: str, lines: Iterable[bytes], on_unsent: Callable[[bytes], None]
) -> None:
    """Send the lines, or raise. If Firehose took only some, `on_unsent` is first called with the others.

    Each line must end in a newline, since Firehose adds none.
    """
    waiting = [b"".join(group) for group in batched_by_size(lines, len, PACKED_BYTES)]
    total = len(waiting)
    try:
        _drain(session, stream, waiting)
    finally:
        if 0 < len(waiting) < total:
            on_unsent(b"".join(waiting))


def _drain(session: Session, stream: str, waiting: list[bytes]) -> None:
    """Send records, and remove from `waiting` those that Firehose took. botocore retries whole calls."""
    calls_with_refusals = calls_without_progress = 0
    while waiting:
        batch = next(batched_by_size(waiting, len, MAX_CALL_BYTES, MAX_CALL_RECORDS))
        with as_config_error(f"aws.firehose names the stream {stream!r}", "ResourceNotFoundException"):
            results = session.client("firehose").put_record_batch(
                DeliveryStreamName=stream, Records=[{"Data": record} for record in batch]
            )["RequestResponses"]
        refused = [record for record, result in zip(batch, results, strict=True) if "ErrorCode" in result]
        waiting[: len(batch)] = refused
        calls_with_refusals = calls_with_refusals + 1 if refused else 0
        calls_without_progress = calls_without_progress + 1 if len(refused) == len(batch) else 0
        if calls_without_progress > len(BACKOFF_SECONDS):
            raise OSError(
                f"The Firehose stream {stream} takes nothing: {results[0]['ErrorCode']}. "
                "If this lasts, have its quota raised."
            )
        if refused:  # with jitter, so that servers do not retry in step
            sleep(
                BACKOFF_SECONDS[min(calls_with_refusals, len(BACKOFF_SECONDS)) - 1] * random.uniform(0.5, 1)
            )
