"""OpenAI's error objects."""

import re
from collections.abc import Mapping
from typing import Any

from paceline.sampling_params import SamplingParams

_FIELDS = re.compile(
    r"\b({})\b".format(
        "|".join(
            ["prompt(?! \\d+:)", "messages", "tools", "tool_choice", "priority", *SamplingParams.__struct_fields__]
        )
    )
)
# The fields of a request that can stand behind each of the engine's. The first that was sent is to blame.
_SOURCES = {
    "structured_outputs": ("structured_outputs", "response_format", "tools"),
    "logprobs": ("top_logprobs",),
    "max_tokens": ("max_completion_tokens",),
    "prompt": ("prompt", "messages"),
}
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(ValueError):
    """A refusal or a failure, with its HTTP status. `param` is the request's field that is to blame."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        # A message may quote the request, and must be fit to encode whatever that held.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, error: Exception, body: Mapping[str, Any] | None = None) -> "ApiError":
        """A ValueError blames the request, whose `body` tells what it calls the field. All else blames the server."""
        if isinstance(error, ApiError):
            return error
        if not isinstance(error, ValueError):
            return cls(str(error), 500)
        if not (found := _FIELDS.search(message := str(error))):
            return cls(message)
        field = next((name for name in _SOURCES.get(found[1], ()) if body and body.get(name) is not None), found[1])
        return cls(field + message[found.end() :] if found.start() == 0 else message, param=field)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
