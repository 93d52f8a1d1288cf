"""An alert as JSON that both Slack and Microsoft Teams show."""

import json
from html import escape
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import HTTPRedirectHandler, Request, build_opener

TIMEOUT_SECONDS = 10


class _NoRedirects(HTTPRedirectHandler):
    """A redirect would turn the POST into a GET, whose success means nothing."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def post(url: str, message: dict[str, Any]) -> None:
    """The address is a secret. So this uses no library that logs it, and no error repeats it."""
    words = {
        "type": "RichTextBlock",
        "inlines": [{"type": "TextRun", "text": message["text"]}],
    }  # not Markdown
    card = {"type": "AdaptiveCard", "version": "1.2", "body": [words]}
    body = {
        "text": escape(message["text"], quote=False),
        "type": "message",
        "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}],
        "alert": message,
    }
    try:
        request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        build_opener(_NoRedirects).open(request, timeout=TIMEOUT_SECONDS).close()
    except HTTPError as error:
        raise ConnectionError(f"it answered {error.code}") from None
    except (OSError, ValueError, HTTPException) as error:
        raise ConnectionError(
            f"it cannot be reached ({type(getattr(error, 'reason', error)).__name__})"
        ) from None
