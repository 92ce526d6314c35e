"""The one place where errors become HTTP statuses. Each dialect has its own shape for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.responses import Response
from starlette.types import Scope

from umekomi import AuthError, InputError, LimitError, ServerError, UmekomiError, UnknownModelError
from umekomi_server.gateways.http.json_writing import dumps
from umekomi_shared.errors import TextTooLongError


class EmptyError(InputError):
    """A request has no texts."""


class WrongModelError(InputError):
    """The model is not of the kind that the route needs."""


class Failure(NamedTuple):
    status: int
    message: str
    error: UmekomiError | None = None


ErrorShape = Callable[[Failure], tuple[int, dict[str, Any]]]  # It gives the reply's status and body.
_STATUSES = {LimitError: 413, UnknownModelError: 404, InputError: 400, AuthError: 401}  # Any other error is a 503.


def openai_shape(failure: Failure) -> tuple[int, dict[str, Any]]:
    status, message, error = failure
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = {401: "invalid_api_key", 413: "limit_exceeded"}.get(status)
    param = f"{error.argument}[{error.index}]" if error and error.index is not None else None
    if isinstance(error, UnknownModelError):
        param, code = "model", "model_not_found"
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


def tei_shape(failure: Failure) -> tuple[int, dict[str, Any]]:
    status, message, error = failure
    if isinstance(error, EmptyError):
        kind = "Empty"
    elif isinstance(error, (WrongModelError, ServerError)):
        status, kind = 424, "Backend"
    elif error and status == 400:
        status, kind = 413 if isinstance(error, TextTooLongError) else 422, "Validation"
    else:
        kind = "Unhealthy" if status >= 500 else "Validation"
    return status, {"error": message, "error_type": kind}


def tei_openai_shape(failure: Failure) -> tuple[int, dict[str, Any]]:
    """TEI's spec names the kind `error_type`, and its examples `type`."""
    status, body = tei_shape(failure)
    return status, {
        "message": body["error"],
        "code": status,
        "error_type": body["error_type"],
        "type": body["error_type"],
    }


def cohere_shape(failure: Failure) -> tuple[int, dict[str, Any]]:
    return failure.status, {"message": failure.message}


def ollama_shape(failure: Failure) -> tuple[int, dict[str, Any]]:
    return failure.status, {"error": failure.message}


def json_response(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(dumps(content), status, headers, "application/json")


def error_response(
    scope: Scope, status: int, message: str, headers: Any = None, error: UmekomiError | None = None
) -> Response:
    status, body = scope["error_shape"](Failure(status, message.encode(errors="backslashreplace").decode(), error))
    return json_response(body, status, headers)


def response_for_error(scope: Scope, error: UmekomiError) -> Response:
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 503)
    return error_response(scope, status, str(error), error=error)
