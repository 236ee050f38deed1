"""The API's description of itself. It holds no data, so it needs no key."""

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html

from service.http.access import Access
from service.http.routing import serves
from service.reply import Reply

router = APIRouter(include_in_schema=False)


@router.get("/openapi.json")
@serves(Access.OPEN)
def openapi(request: Request) -> Reply:
    return Reply.json(request.app.openapi())


@router.get("/docs")
@serves(Access.OPEN)
async def docs() -> Response:
    return get_swagger_ui_html(openapi_url="openapi.json", title="batchnorm-service API")
