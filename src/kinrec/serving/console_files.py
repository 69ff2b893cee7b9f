"""The static files of the console and of the API documentation."""

from importlib.resources import files
from pathlib import PurePosixPath

from fastapi import APIRouter, HTTPException, Request, Response

#: Python's `mimetypes` is not used, because it takes the type of .js from the system's configuration.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
_PAGE_DIRECTORY = files(__package__) / "page"
#: The file name for each URL path. None holds data of the model.
STATIC_FILES = {
    "/": "index.html",
    "/docs": "docs.html",
    **{f"/page/{file.name}": file.name for file in _PAGE_DIRECTORY.iterdir() if file.name.endswith((".css", ".js"))},
}


def create_static_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    contents = {name: (_PAGE_DIRECTORY / name).read_bytes() for name in STATIC_FILES.values()}

    @router.get("/")
    @router.get("/docs")
    @router.get("/page/{file_name}")
    async def get_static_file(request: Request) -> Response:
        if (name := STATIC_FILES.get(request.scope["path"])) is None:
            raise HTTPException(404)
        return Response(contents[name], media_type=MEDIA_TYPES[PurePosixPath(name).suffix])

    return router
