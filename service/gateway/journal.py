"""What ties a request to the log: its ID, the caller's trace, and the audit line."""

import logging
import random
import re
from binascii import hexlify
from typing import Any

from service.http.call import Call

audit = logging.getLogger("service.audit")

_USABLE = re.compile(rb"[ -~]{1,200}")


def request_id(headers: dict[bytes, bytes]) -> bytes:
    """A new one is random, since a counter would tell one team how busy the others are."""
    given = headers.get(b"x-request-id")
    return given if given and _USABLE.fullmatch(given) else hexlify(random.getrandbits(128).to_bytes(16))


def describe(call: Call, identifier: bytes) -> dict[str, Any]:
    """For a log line. It leaves out the headers and the body, which may hold secrets or data."""
    trace = call.headers.get(b"traceparent")
    return {
        "request_id": identifier.decode(),
        "traceparent": trace.decode() if trace and _USABLE.fullmatch(trace) else None,
        "by": call.grant.label,
        "method": call.line.method,
        "path": call.line.path[:1000],
    }
