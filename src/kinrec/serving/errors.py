"""Error responses. Each has the JSON body `{"detail": [{"loc": [...], "msg": "..."}]}`."""

import json
from collections.abc import Iterable, Mapping, Sequence

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from kinrec.utils.errors import KinrecError

MAX_REPORTED_ERRORS = 10


def build_error_response(
    status_code: int, errors: Iterable[tuple[Sequence[object], str]], headers: Mapping[str, str] | None = None
) -> Response:
    """Each of `errors` is a field's path and a message. The JSON is ASCII, as a field name may be invalid Unicode."""
    detail = [{"loc": list(location), "msg": message} for location, message in errors]
    return Response(json.dumps({"detail": detail}), status_code, headers, "application/json")


async def handle_exception(request: Request, error: Exception) -> Response:
    """Convert a RequestValidationError, an HTTPException or a KinrecError into a response."""
    if isinstance(error, RequestValidationError):
        return build_error_response(
            422, [(entry["loc"], entry["msg"]) for entry in error.errors()[:MAX_REPORTED_ERRORS]]
        )
    if isinstance(error, HTTPException):
        location = {404: "path", 405: "path", 503: "server"}.get(error.status_code, "body")
        return build_error_response(error.status_code, [([location], error.detail)], error.headers)
    assert isinstance(error, KinrecError)
    location = "body" if request.method == "POST" else "query"
    return build_error_response(422, [([location, error.argument] if error.argument else ["model"], str(error))])
