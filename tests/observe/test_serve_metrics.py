"""`aiotensor serve` as its operator sees it: /metrics, /healthz, the log and SIGHUP."""

import asyncio
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import httpx
import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

import aiotensor as at
from aiotensor._commands import logs, metrics_port
from aiotensor._transport import Address
from tests.observe.support import APPS, COMMAND, environment

CALLS, WAITS = "aiotensor_call_duration_seconds", "aiotensor_queue_wait_seconds"


class Deployment:
    def __init__(self, folder, process, web):
        self.folder, self.process, self.web = folder, process, web
        self.address = f"unix://{folder}/s"

    def write(self, name, text=""):
        (self.folder / "new").write_text(text)
        (self.folder / "new").rename(self.folder / name)

    def has(self, name):
        return (self.folder / name).exists()

    def log(self):
        return (self.folder / "log").read_text()

    def health(self):
        reply = self.web.get("/healthz")
        return reply.status_code, reply.text.strip()

    def samples(self):
        text = self.web.get("/metrics").raise_for_status().text
        return [each for family in text_string_to_metric_families(text) for each in family.samples]

    def value(self, name, **labels):
        fitting = [
            s for s in self.samples() if s.name == name and labels.items() <= s.labels.items()
        ]
        return sum(sample.value for sample in fitting) if fitting else None


@contextmanager
def deployed(folder, *options):
    shutil.copy(APPS / "ward.py", folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = f"127.0.0.1:{free.getsockname()[1]}"
    line = f"serve ward --init load --address unix://{folder}/s --metrics {where}".split()
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            [*COMMAND, *line, *options],
            cwd=folder,
            env=environment(AIOTENSOR_SECRET="hush-hush", PYTHONDONTWRITEBYTECODE="1"),
            stdout=log,
            stderr=log,
        ) as process,
        httpx.Client(base_url=f"http://{where}", timeout=60, trust_env=False) as web,
    ):
        try:
            yield Deployment(folder, process, web)
        finally:
            process.kill()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pool")
    (folder / "weights").write_text("1")
    with deployed(folder, "--workers", "1", "--devices", "cpu") as server:
        asyncio.run(until(lambda: "Metrics at http://127.0.0.1:" in server.log()))
        yield server


async def test_calls_are_timed_by_worker_function_and_status(pool):
    assert pool.health() == (200, "ok")
    assert pool.value(f"{CALLS}_count", worker="main", function="predict", status="OK") == 0
    async with at.connect(pool.address) as peer:
        held = at.rpc_call(peer, "block_thread", "first")
        queued = [at.rpc_call(peer, "predict", "my-argument") for _ in range(3)]
        with pytest.raises(at.DeadlineExceeded):
            await at.rpc_call(peer.with_options(timeout=0.3), "predict")
        pool.write("first")
        await asyncio.gather(held, *queued)
    await until(lambda: pool.value(f"{CALLS}_count", function="predict") == 8)
    for worker in "main", "0":
        ok = {"worker": worker, "function": "predict", "status": "OK"}
        assert pool.value(f"{CALLS}_count", **ok) == 3
        assert pool.value(f"{CALLS}_bucket", **ok, le="0.25") == 0
        assert pool.value(f"{CALLS}_sum", **ok) > 0.75
        assert pool.value("process_resident_memory_bytes", worker=worker) > 0
    assert pool.value(f"{CALLS}_count", worker="main", status="DEADLINE_EXCEEDED") == 1
    waits = {"worker": "0", "function": "predict", "queue": "thread"}
    assert pool.value(f"{WAITS}_count", **waits) == 3  # The one that expired never started.
    assert pool.value(f"{WAITS}_sum", **waits) > 0
    assert pool.value("aiotensor_workers", worker="main") == 1
    text = pool.web.get("/metrics").text
    assert not any(word in text for word in ("my-argument", "hush-hush", str(pool.folder)))


async def test_a_batch_counts_its_size_and_each_callers_wait(pool):
    async with at.connect(pool.address) as peer:
        await asyncio.gather(*(at.rpc_call(peer, "shout", text) for text in "abc"))
    assert pool.value(f"{WAITS}_count", worker="0", function="shout", queue="batch") == 3
    sizes = [pool.value("aiotensor_batch_size_bucket", worker="0", le=le) for le in ("2.0", "4.0")]
    assert sizes == [0, 1]


async def test_names_that_are_not_exposed_make_no_series(pool):
    async with at.connect(pool.address) as peer:
        views = peer, peer.with_options(timeout=1e-6)
        calls = [at.rpc_call(views[i % 2], f"made-up-{i}") for i in range(30)]
        for call in calls[::3]:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
    assert pool.value(f"{CALLS}_count", worker="0", function="_OTHER") >= 10
    assert "made-up" not in pool.web.get("/metrics").text + pool.log()


async def test_a_workers_failure_is_logged_once_and_as_text(pool):
    async with at.connect(pool.address) as peer:
        with pytest.raises(ValueError):
            await at.rpc_call(peer, "fail", "\x1b[2Jone\nforged")
    await until(lambda: "forged" in pool.log())
    log = pool.log()
    assert log.count("fail failed") == 1 and "raise ValueError(text)" in log
    assert "\x1b" not in log and "\nforged" not in log
    assert "loaded 1" in log and "a detail" not in log


async def test_a_worker_that_does_not_answer_shows_as_down(pool):
    async with at.connect(pool.address) as peer:
        call = at.rpc_call(peer, "block_loop", "second")
        await until(lambda: pool.has("second.waiting"))
        of_worker = {s.name: s.value for s in pool.samples() if s.labels.get("worker") == "0"}
        pool.write("second")
        await call
    assert of_worker["aiotensor_up"] == 0 and of_worker["process_cpu_seconds_total"] > 0
    assert "aiotensor_calls_running" not in of_worker
    await until(lambda: pool.value("aiotensor_up", worker="0"))


async def test_sighup_loads_new_code_and_weights_and_loses_no_call(pool):
    async def call_until_reload(outcome):
        pool.process.send_signal(signal.SIGHUP)
        async with asyncio.timeout(100):
            while not pool.value("aiotensor_reloads_total", outcome=outcome):
                assert await at.rpc_call(peer, "predict") in (1, 2)
                assert pool.health() == (200, "ok")
                await asyncio.sleep(0.1)

    async with at.connect(pool.address) as peer:
        pool.write("weights", "damaged")
        await call_until_reload("failed")
        assert await at.rpc_call(peer, "predict") == 1
        assert "the reload failed" in pool.log() and "'damaged'" in pool.log()

        pool.write("weights", "2")
        source = (APPS / "ward.py").read_text()
        pool.write("ward.py", f"{source}\nservice.expose(lambda: 'new', name='added')\n")
        await call_until_reload("ok")
        assert await at.rpc_call(peer, "predict") == 2
        assert await at.rpc_call(peer, "added") == "new"
    await until(lambda: pool.value(f"{CALLS}_count", function="added") == 2)


async def test_a_plain_server_from_start_to_end(tmp_path):
    options = "--stuck-timeout", "0.2", "--log-level", "WARNING", "--drain", "60"
    with deployed(tmp_path, *options) as server:
        await until(lambda: server.has("weights.waiting"))
        assert server.health() == (503, "starting") and server.value("aiotensor_healthy") == 0
        server.write("weights", "1")
        await until(lambda: "Serving" in server.log())
        async with at.connect(server.address) as peer:
            call = at.rpc_call(peer, "block_loop", "first")
            await until(lambda: server.has("first.waiting") and server.health()[0] == 503)
            await until(lambda: server.value("aiotensor_loop_lag_seconds") > 0.1)
            server.write("first")
            await call
            await until(lambda: server.health()[0] == 200)

            call = at.rpc_call(peer, "block_thread", "second")
            await until(lambda: server.has("second.waiting"))
            call.cancel()
            await until(lambda: server.health()[0] == 503 and server.value("aiotensor_stuck_calls"))
            server.write("second")
            await until(lambda: server.health()[0] == 200)

            server.process.send_signal(signal.SIGHUP)
            await until(lambda: "restart with --workers" in server.log())
            with pytest.raises(ValueError):
                await at.rpc_call(peer, "fail", "sold out")
            call = at.rpc_call(peer, "block_thread", "third")
            await until(lambda: server.has("third.waiting"))
            server.process.terminate()
            await until(lambda: server.health()[0] == 503)
            server.write("third")
            await call
        assert await asyncio.to_thread(server.process.wait) == 0
    assert "ValueError: sold out" in server.log() and "loaded 1" not in server.log()


@pytest.fixture
def port():
    address = Address.parse("tcp://127.0.0.1:0")
    with metrics_port.MetricsPort(address, CollectorRegistry(), lambda: None) as opened:
        yield opened._sock.getsockname()


def ask(port, request):
    with socket.create_connection(port, timeout=60) as client, suppress(ConnectionError):
        client.sendall(request)
        return client.recv(1000)
    return b""


def test_silent_clients_do_not_keep_a_probe_out(port, monkeypatch):
    monkeypatch.setattr(metrics_port, "_CONNECTIONS", 4)
    monkeypatch.setattr(metrics_port._Request, "timeout", 1000)
    with ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(port, 60)) for _ in range(8)]
        assert b" 200 " in ask(port, b"GET /healthz HTTP/1.1\r\n\r\n")
        assert [client.recv(1) for client in silent[:5]] == [b""] * 5


def test_the_port_is_on_one_address_and_answers_only_its_paths(port, capfd):
    assert port[0] == "127.0.0.1"
    assert b" 200 " in ask(port, b"HEAD /healthz?from=probe HTTP/1.1\r\n\r\n")
    assert b" 404 " in ask(port, b"GET /other HTTP/1.1\r\n\r\n")
    assert b" 501 " in ask(port, b"POST /metrics HTTP/1.1\r\n\r\n")
    assert b"400" in ask(port, b"\x16\x03 not http\r\n\r\n")
    assert ask(port, b"GET /healthz HTTP/1.1\r\nlong: " + b"x" * 20_000 + b"\r\n\r\n") == b""
    assert capfd.readouterr() == ("", "")


def test_a_flood_of_failures_makes_a_bounded_log(caplog, monkeypatch):
    now, failed = 0.0, logs.FailureLog()
    monkeypatch.setattr(logs, "monotonic", lambda: now)
    for _ in range(100):
        failed("f", at.Overloaded("full"))
        failed("f", ValueError("x" * 100_000))
    assert len(caplog.records) == 11 and len(caplog.text) < 200_000
    now = 1.0
    failed("g", KeyError())
    assert "g failed" in caplog.text
