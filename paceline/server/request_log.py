"""Gives each request an id and a line in the log, whatever its route. No prompt, reply or key is ever in that line."""

import logging
import re
import time
import uuid
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.errors import RequestError
from paceline.server.delivery import Delivery

logger = logging.getLogger(__name__)
ID_HEADER = "X-Request-Id"
_FIT_TO_ECHO = re.compile(r"[ -~]{1,256}")
_PROBES = ("/health", "/ready", "/metrics")
CLIENT_LEFT = 499  # as nginx logs it
_MAX_WORD_CHARS = 256


@dataclass(slots=True)
class _Record:
    id: str
    arrived_s: float
    status: int = CLIENT_LEFT
    failure: RequestError | None = None
    delivery: Delivery | None = None


_RECORD: ContextVar[_Record] = ContextVar("record")  # of the request that the present task serves


def note_failure(failure: RequestError) -> None:
    if record := _RECORD.get(None):
        record.failure = failure


def note_delivery(delivery: Delivery) -> None:
    if record := _RECORD.get(None):
        record.delivery = delivery


class RequestLog:
    """ASGI middleware. Probes come every few seconds, so they are logged only at the level debug."""

    def __init__(self, app: ASGIApp, enabled: bool) -> None:
        self._app = app
        self._enabled = enabled

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        asked = Headers(scope=scope)
        given, asks_as_anthropic = asked.get(ID_HEADER, ""), "anthropic-version" in asked
        record = _Record(given if _FIT_TO_ECHO.fullmatch(given) else uuid.uuid4().hex, time.monotonic())

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                headers = MutableHeaders(scope=message)
                headers[ID_HEADER] = record.id
                if asks_as_anthropic:
                    headers["request-id"] = record.id
            await send(message)

        token = _RECORD.set(record)
        try:
            await self._app(scope, receive, send_with_id)
        finally:
            _RECORD.reset(token)
            is_probe = scope["path"].removeprefix(scope.get("root_path", "")) in _PROBES
            if self._enabled and logger.isEnabledFor(level := _level(record, is_probe)):
                route = f"{scope['method']} {_word(scope['path'])}"
                logger.log(level, "%s %d %s", route, record.status, " ".join(_fields(record)))


def _level(record: _Record, is_probe: bool) -> int:
    return logging.DEBUG if is_probe else logging.WARNING if record.status >= 500 else logging.INFO


def _fields(record: _Record) -> Iterator[str]:
    yield f"id={_word(record.id)}"
    if record.failure is not None:  # its message may quote the request
        yield from (f"{name}={_word(value)}" for name in ("code", "field") if (value := getattr(record.failure, name)))
    if record.delivery is not None:
        yield from _run_fields(record.delivery)
    yield f"total_s={time.monotonic() - record.arrived_s:.3f}"


def _run_fields(delivery: Delivery) -> Iterator[str]:
    generations, timelines = delivery.run.generations, delivery.timelines
    yield f"finish={','.join(sorted({reason for each in generations for reason in delivery.reasons(each)}))}"
    yield f"prompt_tokens={sum(len(each.requests[0].prompt) for each in generations)}"
    yield f"cached_tokens={sum(each.num_cached_tokens for each in generations)}"
    yield f"generated_tokens={sum(each.num_tokens for each in generations)}"
    if waits := [each.queue_s for each in timelines if each.queue_s is not None]:
        yield f"queue_s={min(waits):.3f}"
    if waits := [each.first_token_s - each.arrived_s for each in timelines if each.first_token_s is not None]:
        yield f"first_token_s={min(waits):.3f}"


def _word(text: str) -> str:
    """A client's text, escaped as in a URL, so that it can forge neither a line nor a field."""
    return quote(text[:_MAX_WORD_CHARS], safe="/:@", errors="replace")
