"""The live page's files, as the server hands them out. integration/test_page.py runs them in a browser."""

import re
from pathlib import Path

import pytest

from spec_exec.serve import page

from serving import serving

STATIC = Path(page.__file__).parent / "static"
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@pytest.fixture(scope="module")
def server(chat_model):
    with serving(chat_model, {"api_key": "secret"}) as clients:
        yield clients


def test_every_file_is_served_without_the_key_and_under_a_strict_policy(server):
    for file in STATIC.iterdir():
        path = "/" if file.name == "index.html" else f"/page/{file.name}"
        response = server.http.get(path)
        assert response.content == file.read_bytes()
        assert response.headers["content-type"].startswith(MEDIA_TYPES[file.suffix])
        assert response.headers["x-content-type-options"] == "nosniff"
        policy = response.headers["content-security-policy"]
        assert "default-src 'none'" in policy
        assert not re.search(r"unsafe|\*|:", policy)
        assert server.http.head(path).status_code == 200


def test_what_the_page_shows_needs_the_key(server):
    assert server.http.get("/stats").status_code == 401
    assert server.http.post("/").status_code == 401


@pytest.mark.parametrize("name", ["missing.js", "index.html", "routes.py", "%2e%2e", "%2e%2e%2froutes.py"])
def test_no_other_file_is_served(server, name):
    assert server.http.get(f"/page/{name}").status_code == 404


def test_the_page_is_not_part_of_the_api(server):
    paths = server.http.get("/openapi.json", headers={"x-api-key": "secret"}).json()["paths"]
    assert [path for path in paths if path == "/" or path.startswith("/page")] == []


def test_no_file_names_another_host():
    addresses = {url for file in STATIC.iterdir() for url in re.findall(r'\w+://[^"\s]+', file.read_text())}
    assert addresses == {"http://www.w3.org/2000/svg"}  # the name of a namespace, which is never fetched
