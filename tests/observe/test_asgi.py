import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress

import anyio
import httpx
import pytest
import torch
from fastapi import Depends, FastAPI, Response

import aiotensor as at
from aiotensor.asgi import Middleware
from tests.observe.support import APPS, environment

GONE = {"type": "http.disconnect"}


@pytest.mark.parametrize("workers", [1, 2])
def test_fastapi_under_uvicorn(workers):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address, descriptor = listener.getsockname(), listener.fileno()
        options = f"--fd {descriptor} --workers {workers} --no-access-log --timeout-keep-alive 60"
        server = subprocess.Popen(
            [sys.executable, "-m", "uvicorn", "site_app:app", *options.split()],
            cwd=APPS,
            env=environment(UVICORN_TIMEOUT_WORKER_HEALTHCHECK="60"),
            pass_fds=[descriptor],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
    with server:
        try:
            pids = {int(server.stdout.readline().split()[1]) for _ in range(workers)}
            assert len(pids) == workers
            for pid in pids:
                for other in pids:  # Only the one that runs takes connections.
                    os.kill(other, signal.SIGCONT if other == pid else signal.SIGSTOP)
                check_one_process(address)
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
            server.terminate()
            output, errors = server.communicate(timeout=60)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
    assert output.count("stopped") == workers
    assert "ERROR" not in errors and "Traceback" not in errors


def check_one_process(address):
    with httpx.Client(base_url="http://{}:{}".format(*address), timeout=60, trust_env=False) as web:

        def until(event):
            while event not in web.get("/events").json():
                time.sleep(0.01)

        assert web.get("/events").json() == []
        with socket.create_connection(address) as client:
            client.sendall(b"POST /wait?name=a HTTP/1.1\r\nhost: x\r\ncontent-length: 2\r\n\r\nhi")
            until("a began")
            assert web.get("/grad").json() is True  # The other request is inside `no_grad`.
        until("a ended")
        web.get("/later")
        until("background")
        assert web.post("/wait?name=b&timeout=0.01", content=bytes(1 << 20)).status_code == 504
        for name, status in ("Overloaded", 429), ("PeerLost", 503):
            reply = web.get(f"/fail/{name}")
            assert (reply.status_code, reply.headers["retry-after"]) == (status, "1")
            assert "retry" in reply.json()["error"]["message"] and "private" not in reply.text


class Client:
    """Plays the server's part for one request."""

    def __init__(self, app, *headers):
        self.inbox, self.sent = asyncio.Queue(), []
        scope = {"type": "http", "method": "GET", "path": "/", "query_string": b""}
        scope["headers"] = list(headers)
        self.task = asyncio.create_task(Middleware(app)(scope, self.inbox.get, self.send))

    async def send(self, message):
        self.sent.append(message)

    async def leave(self):
        self.inbox.put_nowait(GONE)
        await settle()

    async def status(self):
        await self.task
        return self.sent[0]["status"]


async def settle():
    for _ in range(30):
        await asyncio.sleep(0)


def raising(error):
    app = FastAPI()

    @app.get("/")
    async def fail():
        raise error

    return app


async def test_it_may_wrap_the_whole_application():
    client = Client(raising(at.Overloaded("full")))
    assert await client.status() == 429 and len(client.sent) == 2
    group = ExceptionGroup("", [ExceptionGroup("", [at.PeerLost("a")]), at.DeadlineExceeded("b")])
    assert await Client(raising(group)).status() == 503


@pytest.mark.parametrize(
    "error", [TimeoutError(), at.AuthError(), ExceptionGroup("", [at.PeerLost("a"), KeyError()])]
)
async def test_other_errors_reach_the_server(error):
    client = Client(raising(error))
    with pytest.raises(type(error)):
        await client.task
    assert client.sent[0]["status"] == 500


@pytest.mark.parametrize("status", [418, 500])
async def test_the_applications_own_handler_comes_first(status):
    app = raising(at.Overloaded("full"))
    app.add_exception_handler(at.Overloaded, lambda *_: Response(status_code=status))
    assert await Client(app).status() == status


async def test_an_error_in_the_middle_of_a_response_breaks_it():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        raise at.PeerLost("lost")

    client = Client(app)
    with pytest.raises(at.PeerLost):
        await client.task
    assert len(client.sent) == 1


async def test_without_a_lifespan_each_request_has_its_own_modes():
    async def app(scope, receive, send):
        with torch.no_grad():
            await asyncio.Event().wait()

    client = Client(app)
    await settle()
    assert torch.is_grad_enabled()
    await client.leave()
    assert await client.status() == 499


@pytest.mark.parametrize("how", ["itself", "gather", "task group"])
async def test_a_cancelled_request_may_await_its_cleanup(how):
    events = []

    async def work():
        try:
            await asyncio.Event().wait()
        finally:
            await settle()
            events.append("cleaned")

    async def app(scope, receive, send):
        if how == "task group":
            try:
                async with anyio.create_task_group() as group:
                    group.start_soon(anyio.sleep_forever)
            finally:
                await settle()
                events.append("cleaned")
        else:
            await (work() if how == "itself" else asyncio.gather(work()))
        events.append("went on")

    client = Client(app)
    await settle()
    await client.leave()
    assert await client.status() == 499 and events == ["cleaned"]
    assert not client.task.cancelling()


async def test_a_dependency_outlasts_the_thread_that_uses_it():
    app, events, began, go = FastAPI(), [], threading.Event(), threading.Event()

    async def session():
        try:
            yield
        finally:
            await settle()
            events.append("closed")

    @app.get("/", dependencies=[Depends(session)])
    def blocking():
        began.set()
        go.wait()
        events.append("used")

    client = Client(app)
    await asyncio.to_thread(began.wait)
    await client.leave()
    await settle()
    go.set()
    await client.task
    assert events == ["used", "closed"]


async def test_the_servers_own_cancellation_is_not_swallowed():
    async def app(scope, receive, send):
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.Event().wait()

    client = Client(app)
    await settle()
    await client.leave()
    client.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await client.task


async def test_a_client_that_has_every_byte_may_leave():
    go, events = asyncio.Event(), []

    async def app(scope, receive, send):
        headers = [(b"content-length", b"2")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"ok", "more_body": True})
        await go.wait()
        events.append(await receive())

    client = Client(app)
    await settle()
    await client.leave()
    go.set()
    assert await client.status() == 200 and events == [GONE]


@pytest.mark.parametrize(("headers", "taken"), [((), 2), ([(b"expect", b"100-continue")], 0)])
async def test_a_body_is_not_taken_far_ahead_of_the_application(headers, taken):
    go, got = asyncio.Event(), []
    chunks = [
        {"type": "http.request", "body": bytes([i]) * 40_000, "more_body": i < 9} for i in range(10)
    ]

    async def app(scope, receive, send):
        await go.wait()
        got.extend([await receive() for _ in chunks])

    client = Client(app, *headers)
    for chunk in chunks:
        client.inbox.put_nowait(chunk)
    await settle()
    assert client.inbox.qsize() == len(chunks) - taken
    go.set()
    await client.task
    assert got == chunks
