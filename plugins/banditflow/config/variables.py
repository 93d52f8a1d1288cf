"""Put environment variables into the text of an experiment's file, as `${NAME}` or `${NAME:-default}`.

Each placeholder becomes a token before the YAML is parsed, and gets its value afterwards. So a placeholder
may stand between brackets, and a value can never add a key or a list item.
"""

import json
import os
import re

_PLACEHOLDER = re.compile(r"\$\$\{|\$\{[^{}\n]*\}?")
_VARIABLE = re.compile(r"\$\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)(?::-(?P<default>[^{}]*))?\}")
_TOKEN = re.compile("\ue000([0-9]+)\ue001")  # private-use characters, which YAML reads as letters
_SECRET_NAME = re.compile(
    r"PASSW(OR)?D|PASSPHRASE|^AIRFLOW_CONN_|(SECRET|TOKEN|CONNECTION_STRING|SQL_ALCHEMY_CONN)(_|$)"
    r"|(API|ACCESS|ACCOUNT|PRIVATE|FERNET)_?KEY|(_KEY|_PWD|(^|_|PG)PASS|CREDENTIALS?)$",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"://[^/\s:@]*:[^\s@]+@|https?://[^/\s@]+@"  # a login in an address
    r"|(password|secret|token|signature|\bsig|(api|access|account|private)_?key)\"?\s*(=|:\s*\")"
    r"|-----BEGIN |//hooks\.slack\.com/",
    re.IGNORECASE,
)
_NUMBER_BOOLEAN_OR_NULL = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?|true|false|null")
_NO_SECRETS = (
    "Settings are stored with models and shown in Airflow, so they must hold no secret. "
    "Put it into an Airflow connection, or have your own code read the variable."
)


class VariableError(ValueError):
    """A placeholder cannot be filled in. The message never has a variable's value."""


class Placeholders:
    """The placeholders of one file."""

    def __init__(self, text: str) -> None:
        self._placeholders: list[str] = []
        self.text_with_tokens = _PLACEHOLDER.sub(self._new_token, text)
        self.as_written: dict[str, str] = {}  # for each text that was filled in, what the file says

    def fill(self, scalar: str, *, quoted: bool) -> object:
        """Return a scalar with its variables. A lone, unquoted one may be a number, a boolean or null."""
        if not _TOKEN.search(scalar):
            return scalar
        text = _TOKEN.sub(lambda token: _value_of(self._placeholders[int(token[1])]), scalar)
        if not quoted and _TOKEN.fullmatch(scalar) and _NUMBER_BOOLEAN_OR_NULL.fullmatch(text or "null"):
            return json.loads(text or "null")
        self.as_written[text] = _TOKEN.sub(lambda token: self._placeholders[int(token[1])], scalar)
        return text

    def _new_token(self, placeholder: re.Match[str]) -> str:
        self._placeholders.append(placeholder[0])
        return f"\ue000{len(self._placeholders) - 1}\ue001"


def _value_of(placeholder: str) -> str:
    if placeholder == "$${":
        return "${"
    if not (variable := _VARIABLE.fullmatch(placeholder)):
        raise VariableError(
            f"{placeholder[:80]} is no variable. "
            "Write ${NAME} or ${NAME:-default}, or $${ for a plain ${."
        )
    name, default = variable.group("name", "default")
    if _SECRET_NAME.search(name):
        raise VariableError(
            f"by its name, the variable {name} is a secret. {_NO_SECRETS} If it is no secret, rename it."
        )
    value = os.environ.get(name, "").strip()  # a value that came from a file may end in a line break
    if _SECRET_VALUE.search(value):
        raise VariableError(f"the variable {name} holds a password, a key or a token. {_NO_SECRETS}")
    if not value and default is None:
        raise VariableError(
            f"the environment variable {name} is {'empty' if name in os.environ else 'not set'}. "
            f"Set it wherever this file is read, or give a default: ${{{name}:-default}}."
        )
    return value or default
