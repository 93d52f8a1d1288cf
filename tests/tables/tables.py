"""Write small tables, and read them back."""

from banditflow.storage.location import Location
from banditflow.tables.mapping import MappedTable


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def table(path, wanted=("unit_id", "action", "reward", "observation"), needed=(), **options):
    return MappedTable(Location.of(str(path)), wanted=wanted, needed=needed, advice="", **options)


def fields(path, **options):
    return [mapped.fields for mapped in table(path, **options)]


def faults(path, **options):
    """By line, the field at fault, or else the reason."""
    return {row.line: fault.field or fault.reason for row, _, fault in table(path, **options) if fault}
