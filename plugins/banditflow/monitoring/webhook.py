"""Post an alert to a webhook, such as one of Slack or Microsoft Teams."""

import json
import re
import ssl
import time
from email.utils import parsedate_to_datetime
from html import escape
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import (
    HTTPRedirectHandler,
    HTTPSHandler,
    OpenerDirector,
    ProxyHandler,
    Request,
    build_opener,
)

from banditflow.storage.connections import Webhook

WEBHOOK_TIMEOUT_SECONDS = 10
WEBHOOK_TRIES = 4
MAX_WAIT_SECONDS = 60  # between the tries of one alert, in all; with timeouts, that fits alerts.LEASE
# Teams' older connectors answer 200 whatever happens, and put a failure into the body.
_FAILURE_IN_BODY = re.compile(
    rb"\s*(?:[^{]*endpoint returned HTTP error (?P<status>\d{3})|Webhook message delivery failed)"
)


class _NoRedirects(HTTPRedirectHandler):
    """Refuses redirects, which would turn the POST into a GET, whose success means nothing."""

    def redirect_request(self, *_: Any, **__: Any) -> None:
        return None


def post_to_webhook(webhook: Webhook, message: dict[str, Any]) -> None:
    """Post an alert as JSON that Slack and Microsoft Teams both show as plain text.

    The address is a secret, so this uses no library that logs it, and no error repeats it.
    """
    text_block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": message["text"]}]}
    card = {"type": "AdaptiveCard", "version": "1.2", "body": [text_block]}
    body = {
        "text": escape(message["text"], quote=False),
        "type": "message",
        "attachments": [{"contentType": "application/vnd.microsoft.card.adaptive", "content": card}],
        "alert": message,
    }
    # Wait here for a rate limit: an alert that stays undelivered is sent only by the next run.
    seconds_left: float = MAX_WAIT_SECONDS
    for attempt in range(1, WEBHOOK_TRIES + 1):
        status, retry_after = _post(webhook, json.dumps(body).encode())
        if 200 <= status < 300:
            return
        wait = _seconds_asked(retry_after, default=2 ** (attempt - 1))
        asks_to_wait = status == 429 or (status == 503 and retry_after)
        if not asks_to_wait or attempt == WEBHOOK_TRIES or wait > seconds_left:
            raise ConnectionError(f"it answered {status}")
        seconds_left -= wait
        time.sleep(wait)


def _post(webhook: Webhook, body: bytes) -> tuple[int, str]:
    """Return the status of the delivery, and the header Retry-After."""
    try:
        request = Request(webhook.url, body, webhook.headers | {"Content-Type": "application/json"})
        with _opener(webhook).open(request, timeout=WEBHOOK_TIMEOUT_SECONDS) as answer:
            start = answer.read(1000)
    except HTTPError as error:
        return error.code, error.headers.get("Retry-After", "")
    except (OSError, ValueError, HTTPException) as error:
        cause = type(getattr(error, "reason", error)).__name__
        raise ConnectionError(f"it cannot be reached ({cause})") from None
    failure = _FAILURE_IN_BODY.match(start)
    return int(failure["status"] or 502) if failure else answer.status, ""


def _opener(webhook: Webhook) -> OpenerDirector:
    tls = None  # the default
    if webhook.verify is not True:
        tls = ssl.create_default_context(cafile=webhook.verify or None)
        if not webhook.verify:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    return build_opener(_NoRedirects, ProxyHandler(webhook.proxies), HTTPSHandler(context=tls))


def _seconds_asked(retry_after: str, default: float) -> float:
    """Read Retry-After, which is a number of seconds or a date."""
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after.strip()):
        return float(retry_after)
    try:
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    except ValueError:
        return default
