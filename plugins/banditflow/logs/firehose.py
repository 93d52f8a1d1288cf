"""Log lines into a Firehose stream, within its limits."""

from collections.abc import Iterable, Iterator

from banditflow.storage.session import Session, blaming

MAX_RECORD_BYTES = 1000 * 1024
MAX_CALL_BYTES = 4_000_000
MAX_CALL_RECORDS = 500
# Firehose bills each record in steps of 5 KB, so lines share records.
PACKED_BYTES = 50 * 1024


def put_lines(session: Session, stream: str, lines: Iterable[bytes]) -> None:
    """Raises unless Firehose took every line. Each must end in a newline, since Firehose adds none."""
    records = (b"".join(group) for group in _groups(lines, PACKED_BYTES, PACKED_BYTES))
    for batch in _groups(records, MAX_CALL_BYTES, MAX_CALL_RECORDS):
        while batch:
            with blaming(f"aws.firehose names the stream {stream!r}", "ResourceNotFoundException"):
                results = session.client("firehose").put_record_batch(
                    DeliveryStreamName=stream, Records=[{"Data": record} for record in batch]
                )["RequestResponses"]
            refused = [record for record, result in zip(batch, results, strict=True) if "ErrorCode" in result]
            if len(refused) == len(batch):
                raise OSError(f"The Firehose stream {stream} takes nothing: {results[0]['ErrorCode']}.")
            batch = refused


def _groups(pieces: Iterable[bytes], max_bytes: int, max_pieces: int) -> Iterator[list[bytes]]:
    group: list[bytes] = []
    size = 0
    for piece in pieces:
        if group and (size + len(piece) > max_bytes or len(group) == max_pieces):
            yield group
            group, size = [], 0
        group.append(piece)
        size += len(piece)
    if group:
        yield group
