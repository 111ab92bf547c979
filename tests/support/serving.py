"""Servers for tests: on a thread of this process, or as the real command."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx
import openai

from spec_exec import PyExecutor
from spec_exec.config.server import ServerArgs
from spec_exec.serve.server import DrainingServer, bind
from spec_exec.serve.service import Service

from tiny_models import unplanned


class Clients:
    def __init__(self, address, api_key="none"):
        self.address, self.url = address, f"http://{address}"
        self.http = httpx.Client(base_url=self.url, timeout=100, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=api_key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def complete(self, prompt, **fields):
        return self.http.post("/v1/completions", json={"model": "m", "prompt": prompt} | fields)

    def chat(self, content, **fields):
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.http.post("/v1/chat/completions", json={"model": "m", "messages": messages} | fields)

    def close(self):
        self.http.close()
        self.openai.close()


def chunks(response):
    *events, done, rest = response.text.split("\n\n")
    assert (response.status_code, done, rest) == (200, "data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def raw_request(server, body, receive_buffer=None):
    host, port = server.address.split(":")
    connection, text = socket.socket(), json.dumps(body)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect((host, int(port)))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(text)}"
    connection.sendall(f"{head}\r\n\r\n{text}".encode())
    return connection


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@contextmanager
def serving(model, server=(), **options):
    """Yields clients that also have the `service`, and an `_executor` as an `LLM` has."""
    args = ServerArgs(port=0, **dict(server))
    with bind(args) as listener, PyExecutor({"model": model} | unplanned(options)) as executor:
        listener.listen()
        clients = Clients("{}:{}".format(*listener.getsockname()))
        clients.service, clients._executor = Service(executor, args), executor
        running = clients.running = DrainingServer(clients.service, "critical")
        thread = threading.Thread(target=running.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield clients
        finally:
            clients.close()
            running.should_exit = running.force_exit = True
            thread.join()


@contextmanager
def serve_command(folder, *arguments, api_key="none", launcher=()):
    """Yields clients that also have the `process`, and the path of its `log`."""
    address, log = folder / "address", folder / "log"
    command = [sys.executable, "-m", "spec_exec.cli.main", "serve", *arguments, "--port", 0, "--report_addr", address]
    command = list(map(str, [*launcher, *command]))
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file) as process,
    ):
        try:
            wait_until(lambda: address.exists() or process.poll() is not None, 300)
            assert address.exists(), log.read_text()
            clients = Clients(address.read_text(), api_key)
            clients.process, clients.log = process, log
            yield clients
            clients.close()
        finally:
            process.kill()
