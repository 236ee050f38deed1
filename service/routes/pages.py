"""The API's description of itself. It holds no data, so it needs no key."""

from functools import cache
from importlib.resources import files

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import RedirectResponse

from bn_core.errors import excerpt
from service.errors import RequestError
from service.http.keys import Access
from service.http.routing import serves
from service.reply import Reply

router = APIRouter(include_in_schema=False)

_FOLDER = files("fastapi_offline") / "static"
_SWAGGER_UI = {"swagger-ui-bundle.js": b"text/javascript", "swagger-ui.css": b"text/css"}


@router.get("/openapi.json")
@serves(Access.OPEN)
async def openapi(request: Request) -> Reply:
    return Reply.json(await request.app.state.runtime.engine.report(0, request.app.openapi))


@router.get("/docs")
@serves(Access.OPEN)
async def docs() -> Response:
    return get_swagger_ui_html(
        openapi_url="docs/openapi.json",
        title="batchnorm-service API",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="static/icon.svg",
        swagger_ui_parameters={"validatorUrl": None},  # or it would send the document's address to swagger.io
    )


@router.get("/docs/")
@serves(Access.OPEN)
async def docs_with_a_slash() -> Response:
    return RedirectResponse("../docs")  # relative, so that it keeps a proxy's path prefix


@router.get("/docs/openapi.json")
@serves(Access.OPEN)
async def openapi_for_docs(request: Request) -> Reply:
    """With a relative server, so that Swagger UI's calls keep a proxy's path prefix. Generators cannot take one."""
    document = await request.app.state.runtime.engine.report(0, request.app.openapi)
    return Reply.json(document | {"servers": [{"url": ".."}]})


@router.get("/docs/{file}")
@serves(Access.OPEN)
async def docs_file(file: str) -> Reply:
    if file not in _SWAGGER_UI:
        raise RequestError("route_not_found", f"Swagger UI has no file {excerpt(file)}")
    return Reply([_read(file)], _SWAGGER_UI[file])


@cache
def _read(file: str) -> bytes:
    return (_FOLDER / file).read_bytes()
