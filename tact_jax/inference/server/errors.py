"""Errors in the format of the OpenAI API."""

from typing import Any


class ApiError(Exception):
    """Fails one request with an HTTP status. `param` names the request field that caused it."""

    def __init__(self, message: str, *, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def to_json(self) -> dict[str, Any]:
        """Returns the response body."""
        error_type = "invalid_request_error"
        if self.status == 429:
            error_type = "rate_limit_error"
        elif self.status >= 500:
            error_type = "server_error"
        return {"error": {"message": str(self), "type": error_type, "param": self.param, "code": self.code}}
