"""Text on its way to a terminal. Files, requests and reasons may hold codes that it would obey."""

import logging
import re

# Controls but tab and newline, marks that reorder text, and the surrogates of file names that are not UTF-8.
_OBEYED = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: object) -> str:
    """With each such character spelled out, as JSON spells it. So JSON stays JSON."""
    return _OBEYED.sub(lambda found: f"\\u{ord(found[0]):04x}", str(text))


class _Harmless(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return harmless(super().format(record))


def log_to_terminal(form: str = "%(message)s") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Harmless(form))
    logging.basicConfig(handlers=[handler], force=True)
