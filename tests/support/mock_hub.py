"""A Hugging Face hub on loopback, which serves folders as commits and fails on demand."""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

HANG = "hang"
_INFO = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)/revision/(?P<revision>[^/?]+)")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<filename>[^?]+)")


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # by repository and revision
        self.files = {}  # by commit and name
        self.failures = {}  # by a part of the path: a status, a status with the hub's error code, or HANG
        self.requests = []
        self.after_listing = lambda: None
        self.honours_ranges = True
        self.closing = threading.Event()

    def publish(self, repo, folder, branch="main"):
        """Commits the folder's files as they are at present, and returns the commit."""
        commit = hashlib.sha1(f"{repo} {len(self.files)}".encode()).hexdigest()
        paths = [path for path in folder.rglob("*") if path.is_file()]
        self.files[commit] = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        self.commits[repo, branch] = self.commits[repo, commit] = commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(self.path)
        failure = next((failure for part, failure in hub.failures.items() if part in self.path), None)
        route = _INFO.match(self.path) or _FILE.match(self.path)
        if failure == HANG:
            hub.closing.wait()
        elif failure is not None:
            self.refuse(*failure if isinstance(failure, tuple) else [failure])
        elif route is None:
            self.refuse(404)
        elif (route["repo"], "main") not in hub.commits:
            self.refuse(401, "RepoNotFound")
        elif (route["repo"], route["revision"]) not in hub.commits:
            self.refuse(404, "RevisionNotFound")
        elif route.re is _INFO:
            self.send_listing(route["repo"], hub.commits[route["repo"], route["revision"]])
        else:
            self.send_file(hub.commits[route["repo"], route["revision"]], route["filename"])

    do_HEAD = do_GET

    def send_listing(self, repo, commit):
        siblings = [{"rfilename": name} for name in self.server.files[commit]]
        self.server.after_listing()
        self.answer(200, {}, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())

    def send_file(self, commit, filename):
        content = self.server.files[commit].get(filename)
        if content is None:
            self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
            return
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked and self.server.honours_ranges:
            self.answer(206, headers, content[int(asked[1]) : int(asked[2]) + 1])
        else:
            self.answer(200, headers, content)

    def refuse(self, status, code=None):
        self.answer(status, {"X-Error-Code": code} if code else {})

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # the client may have all that it wants
                self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serving(cache):
    """Points this process and its children at a new mock hub and at this cache. Retries do not wait."""
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "0"}.items():
            patch.setenv(name, value)
        patch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")

        # The library has read the environment already.
        constants = huggingface_hub.constants
        patch.setattr(constants, "ENDPOINT", endpoint)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
        patch.setattr("huggingface_hub.utils._http.time", _Impatient())
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()


class _Impatient:
    """The `time` module without its sleep."""

    def __getattr__(self, name):
        return (lambda seconds: None) if name == "sleep" else getattr(time, name)
