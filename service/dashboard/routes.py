"""The dashboard's files. They hold no data, so they need no key; the page asks for one when the API does."""

import hashlib
from pathlib import Path

from fastapi import APIRouter, Request, Response

from bn_core.errors import excerpt
from service.errors import RequestError
from service.http.keys import Access
from service.http.routing import serves

router = APIRouter(include_in_schema=False)

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_STATIC = Path(__file__).with_name("static")
_FILES = {
    path.relative_to(_STATIC).as_posix(): (path.read_bytes(), _MEDIA_TYPES[path.suffix])
    for path in _STATIC.rglob("*")
    if path.suffix in _MEDIA_TYPES
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # always revalidated, so that an upgrade never mixes old and new modules
}


@router.get("/")
@serves(Access.OPEN)
async def dashboard(request: Request) -> Response:
    return _answer(request, "index.html")


@router.get("/static/{file}")
@serves(Access.OPEN)
async def dashboard_file(request: Request, file: str) -> Response:
    return _answer(request, file)


@router.get("/static/{folder}/{file}")
@serves(Access.OPEN)
async def dashboard_folder_file(request: Request, folder: str, file: str) -> Response:
    return _answer(request, f"{folder}/{file}")


def _answer(request: Request, file: str) -> Response:
    if file not in _FILES:
        raise RequestError("route_not_found", f"the dashboard has no file {excerpt(file)}")
    content, media_type = _FILES[file]
    headers = _HEADERS | {"ETag": f'"{hashlib.sha256(content).hexdigest()[:16]}"'}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return Response(content, headers=headers, media_type=media_type)
