"""Anthropic's error objects."""

from typing import Any

from paceline.errors import RequestError

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def error_object(error: RequestError) -> dict[str, Any]:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    about: dict[str, Any] = {"type": kind, "message": str(error)}
    if error.field == "thread":  # the package's tool runner asks for one, and at this code goes on without
        about["details"] = {"error_code": "thread_unsupported_request"}
    return {"type": "error", "error": about}
