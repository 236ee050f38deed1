"""What ties a request to the log: its ID, the caller's trace, and the audit line."""

import itertools
import logging
import re
import secrets
from typing import Any

from service.http.call import Call

audit = logging.getLogger("service.audit")

_USABLE = re.compile(rb"[ -~]{1,200}")
_PROCESS, _NUMBERS = secrets.token_hex(8).encode(), itertools.count()  # a random ID each time costs a system call


def request_id(headers: dict[bytes, bytes]) -> bytes:
    given = headers.get(b"x-request-id")
    return given if given and _USABLE.fullmatch(given) else b"%b%016x" % (_PROCESS, next(_NUMBERS))


def describe(call: Call, identifier: bytes) -> dict[str, Any]:
    """For a log line. It leaves out the headers and the body, which may hold secrets or data."""
    trace = call.headers.get(b"traceparent")
    return {
        "request_id": identifier.decode(),
        "traceparent": trace.decode() if trace and _USABLE.fullmatch(trace) else None,
        "by": call.grant.label,
        "method": call.scope["method"],
        "path": call.scope["path"][:1000],
    }
