"""OpenAI's error objects."""

import re
from typing import Any

from paceline.sampling_params import SamplingParams

_FIELDS = re.compile(
    r"\b({})\b".format(
        "|".join(["prompt(?! \\d+:)", "messages", "tools", "tool_choice", *SamplingParams.__struct_fields__])
    )
)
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
    def of(cls, error: Exception) -> "ApiError":
        """A ValueError blames the request, and anything else the server."""
        if isinstance(error, ApiError):
            return error
        if not isinstance(error, ValueError):
            return cls(str(error), 500)
        field = _FIELDS.search(str(error))
        return cls(str(error), param=field[1] if field else None)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
