"""Any exception as a response with OpenAI's error object."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import Response

from mmproc.errors import DeviceError, MMProcError, UuidError
from mmproc.protocols.openai.responses import error_code

_STATUSES = {"media_forbidden": 403, "generation_failed": 500}  # any other refusal is the request's fault
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_log = logging.getLogger("mmproc")


class HttpError(Exception):
    """A refusal with its status, its OpenAI `code`, and any further members of the error object."""

    def __init__(
        self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None, **members: Any
    ) -> None:
        super().__init__(message)
        self.status = status
        self._headers = headers
        kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": None, "code": code, **members}}

    def response(self) -> Response:
        return json_response(self.body, self.status, self._headers)


def as_http_error(error: Exception) -> HttpError:
    """A bug is logged, and its text is kept from the client."""
    if isinstance(error, HttpError):
        return error
    if not isinstance(error, MMProcError):
        _log.error("a request failed", exc_info=error)
        return HttpError(500, "internal_error", "the server failed; its log has the cause")
    code = error_code(error)
    status = 503 if isinstance(error, DeviceError) else _STATUSES.get(code, 400)
    if status >= 500:
        _log.error("a request failed: %s", error)
    if isinstance(error, UuidError):
        return HttpError(status, code, str(error), uuids=error.uuids)
    return HttpError(status, code, str(error))


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, since a message may quote half a character from the request."""
    return Response(json.dumps(body), status, headers, media_type="application/json")
