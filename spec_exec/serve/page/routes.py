"""The routes that serve the live page's files."""

from importlib import resources
from pathlib import PurePath

from fastapi import FastAPI
from starlette.responses import Response

from spec_exec.serve.errors import HttpError

# Python's own table is not used, since on some systems it gives scripts a type that browsers refuse.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CONTENT_SECURITY_POLICY = [
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser refuses to parse any string as markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # so that a browser never mixes the files of two releases
}


def add_page_routes(app: FastAPI) -> None:
    """Adds `GET /` for the page, and `GET /page/{name}` for the files that it loads."""
    files = _read_files()
    index = files.pop("index.html")

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def page() -> Response:
        return Response(index, media_type=_MEDIA_TYPES[".html"], headers=_HEADERS)

    @app.api_route("/page/{name}", methods=["GET", "HEAD"], include_in_schema=False)
    async def page_file(name: str) -> Response:
        if name not in files:
            raise HttpError(404, f"The page has no file {name!r:.80}.")
        return Response(files[name], media_type=_MEDIA_TYPES[PurePath(name).suffix], headers=_HEADERS)


def _read_files() -> dict[str, bytes]:
    """Returns the page's files by name. They are read once, so that no request's path reaches the file system."""
    folder = resources.files("spec_exec.serve.page") / "static"
    return {file.name: file.read_bytes() for file in folder.iterdir() if PurePath(file.name).suffix in _MEDIA_TYPES}
