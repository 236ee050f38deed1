"""Errors as HTTP answers. Only this module knows which status a code has."""

import errno
from http import HTTPStatus

import orjson
from pydantic import BaseModel, Field

from bn_core.errors import BatchNormError
from service.reply import Reply

PROBLEM_TYPE = "application/problem+json"

_CODES_BY_STATUS = {
    400: ["malformed_body", "malformed_header", "client_disconnected"],
    401: ["unauthenticated"],
    403: ["insufficient_scope", "origin_not_allowed"],
    404: [
        "route_not_found",
        "layer_not_found",
        "model_not_found",
        "snapshot_not_found",
        "version_not_found",
        "baseline_not_found",
        "stream_not_found",
        "incident_not_found",
    ],
    405: ["method_not_allowed"],
    406: ["not_acceptable"],
    408: ["upload_stalled"],
    409: [
        "config_conflict",
        "version_conflict",
        "snapshot_conflict",
        "has_snapshots",
        "layer_frozen",
        "limit_reached",
        "model_conflict",
        "offset_conflict",
        "incident_conflict",
    ],
    410: ["version_gone"],
    412: ["precondition_failed"],
    413: ["body_too_large"],
    415: ["unsupported_media_type"],
    422: [
        "invalid_value",
        "invalid_name",
        "invalid_query",
        "shape_mismatch",
        "column_mismatch",
        "ambiguous_table",
        "unsupported_dtype",
        "non_finite_input",
        "non_finite_result",
        "empty_batch",
        "batch_too_small",
        "history_too_short",
        "not_affine",
        "not_invertible",
        "idempotency_key_reused",
    ],
    500: ["internal_error"],
    503: [
        "overloaded",
        "store_unavailable",
        "store_full",
        "store_corrupt",
        "monitor_blind",
        "device_out_of_memory",
        "device_failed",
    ],
}
STATUS = {code: status for status, codes in _CODES_BY_STATUS.items() for code in codes}


class RequestError(BatchNormError):
    """A refusal that concerns HTTP, not the layer."""


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(description="Stable; branch on this.", json_schema_extra={"enum": [*STATUS]})
    detail: str = Field(description="What was expected, what came, and where.")
    position: int | None = Field(default=None, description="With `offset_conflict`: where the stream stands.")


def error_reply(error: BatchNormError, path: str) -> Reply:
    status = STATUS[error.code]
    detail = error.detail.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    if path.startswith("/v2"):  # the Open Inference Protocol has its own form
        reply = Reply.json({"error": detail}, status)
    else:
        problem = Problem(title=HTTPStatus(status).phrase, status=status, code=error.code, detail=detail)
        problem.position = error.position
        reply = Reply([orjson.dumps(problem.model_dump(exclude_none=True))], PROBLEM_TYPE.encode(), status)
    if status == 401:
        reply.raw_headers.append((b"www-authenticate", b"Bearer"))
    elif status == 408:
        reply.raw_headers.append((b"connection", b"close"))
    elif status == 503:
        reply.raw_headers.append((b"retry-after", b"1"))
    return reply


def as_refusal(error: Exception) -> BatchNormError:
    if isinstance(error, BatchNormError):
        return error
    if isinstance(error, MemoryError):
        return RequestError("overloaded", "the server ran out of memory for this request; try again")
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return RequestError("overloaded", "the server has run out of file descriptors; try again")
    return RequestError("internal_error", "the server failed; its log has the cause")


def drop_tracebacks(error: object) -> None:
    """They lead to frames that hold both the error and the body, a cycle that would outlive the body's budget."""
    while isinstance(error, BaseException):
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
