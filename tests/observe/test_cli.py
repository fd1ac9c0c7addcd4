import asyncio
import json
import os
import signal
import socket
import ssl
import subprocess
import sys

import pytest
import torch
import trustme
from cryptography.hazmat.primitives import serialization

import aiotensor as at
from aiotensor._commands import checkup, serving
from aiotensor._commands.tls import Tls
from aiotensor._transport import segments
from tests.observe.support import APPS, COMMAND, environment, served


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "serve", "--help"]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    assert "--workers" in done.stdout
    assert "aiotensor.cli" in done.stderr and "torch" not in done.stderr


async def test_workers_run_init_and_the_handlers(shop):
    async with at.connect(shop.address) as peer:
        who = await at.rpc_call(peer, "who")
    assert who["loaded"] == [who["pid"]] != [shop.pid] and not who["grad"]


async def test_a_deployment_with_tls_and_a_secret_drains_on_sigterm(tmp_path, command, monkeypatch):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    ca, cert, key = (tmp_path / name for name in ("ca", "cert", "key"))
    authority.cert_pem.write_to_path(ca)
    issued.cert_chain_pems[0].write_to_path(cert)
    issued.private_key_pem.write_to_path(key)
    tls = "--ca", ca, "--cert", cert, "--key", key
    context = ssl.create_default_context(cafile=ca)
    context.load_cert_chain(cert, key)
    options = "--address", "tcp://127.0.0.1:0", "--init", "shop:load", "--allow", "Coupon", *tls

    async def inspect(*arguments):
        status, _, errors = await asyncio.to_thread(command, "inspect", process.address, *arguments)
        return status, errors

    with served("shop.py", *options, AIOTENSOR_SECRET="open\n") as process:
        monkeypatch.setenv("AIOTENSOR_SECRET", "shut")
        assert await inspect(*tls) == (
            1,
            "aiotensor: the secrets differ: give both ends the same AIOTENSOR_SECRET\n",
        )
        monkeypatch.setenv("AIOTENSOR_SECRET", "open")
        assert await inspect(*tls) == (0, "")
        assert "the server speaks TLS: give TLS files" in (await inspect())[1]
        assert (await inspect("--ca", ca))[0] == 1  # It has no certificate of its own.
        monkeypatch.syspath_prepend(APPS)
        coupon = __import__("shop").Coupon(5)
        async with at.connect(process.address, ssl=context, allow=[type(coupon)]) as peer:
            assert await at.rpc_call(peer, "echo", coupon) == coupon
            who = await at.rpc_call(peer, "who")
            assert (who["loaded"], who["grad"], who["otel"]) == ([process.pid], False, False)
            call = at.rpc_call(peer, "slow", 0.3)
            await peer.ping()
            process.terminate()
            assert await call == "finished"
        assert await asyncio.to_thread(process.wait) == 0
        assert (await inspect(*tls))[0] == 1


async def test_a_served_pool_drains_on_sigterm_and_leaves_nothing(tmp_path):
    address = f"unix://{tmp_path}/s"
    with served("shop", "--workers", 1, "--devices", "cpu", "--address", address) as process:
        async with at.connect(address) as peer:
            worker = (await at.rpc_call(peer, "who"))["pid"]
            call = at.rpc_call(peer, "slow", 0.3)
            await peer.ping()
            process.terminate()
            assert await call == "finished"
        assert await asyncio.to_thread(process.wait) == 0
    assert not os.listdir(tmp_path)
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


async def test_without_workers_a_device_fault_ends_the_server(sim_devices, tmp_path):
    service, address = at.Service(), f"unix://{tmp_path}/s"
    service.expose(lambda: sim_devices.tensor([1]).item(), name="compute")
    plan = serving.Arguments("app:service", address, 0, None, None, [], 10, None)
    running = asyncio.create_task(serving._serve(plan, service, None, []))
    async with at.connect(address, wait=10) as peer:
        assert await at.rpc_call(peer, "compute") == 1
        sim_devices.fault(0)
        with pytest.raises(at.DeviceError):
            await at.rpc_call(peer, "compute")
    with pytest.raises(at.DeviceError, match="restart"):
        await running


@pytest.mark.parametrize("form", ["PKCS8", "TraditionalOpenSSL"])
def test_an_encrypted_key_is_called_that(tmp_path, command, form):
    issued = trustme.CA().issue_cert("127.0.0.1")
    encrypted = serialization.load_pem_private_key(
        issued.private_key_pem.bytes(), None
    ).private_bytes(
        serialization.Encoding.PEM,
        getattr(serialization.PrivateFormat, form),
        serialization.BestAvailableEncryption(b"password"),
    )
    (key := tmp_path / "key").write_bytes(encrypted)
    (cert := tmp_path / "cert").write_bytes(issued.cert_chain_pems[0].bytes() + encrypted)
    for start in ("serve", "shop"), ("inspect", "tcp://127.0.0.1:1"):
        for files, named in (("--cert", cert, "--key", key), key), (("--cert", cert), cert):
            status, _, errors = command(*start, *files)
            assert status == 2 and f"the key in {named} is encrypted" in errors


def test_pem_files_saved_on_windows(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    files = {
        "cert": issued.cert_chain_pems[0],
        "key": issued.private_key_pem,
        "ca": authority.cert_pem,
    }
    for name, pem in files.items():
        (tmp_path / name).write_text(pem.bytes().decode(), "utf-8-sig", newline="\r\n")
    context = Tls(*(tmp_path / name for name in files), off=False).for_server()
    assert len(context.get_ca_certs()) == 1


def test_inspect_shows_signatures_and_figures_as_plain_text(shop, command, monkeypatch):
    status, out, _ = command("inspect", shop.address)
    assert status == 0
    for text in "who() -> dict", "Where this runs.", "Basket.add(self, n: int)", "Worker 0":
        assert text in out
    assert "'[red]x[/red]'" in out
    assert r"\x1b]0;title\x07 [bold]plain[/bold] \u202eright \x9b2J :smile:" in out
    assert out.replace("\n", "").isprintable()


def test_inspect_as_json(shop, command):
    status, out, _ = command("inspect", shop.address, "--json")
    report = json.loads(out)
    assert status == 0 and out.isascii() and report["ping"] > 0
    assert report["exposed"]["count"]["kind"] == "generator"
    assert report["exposed"]["loud"]["doc"].startswith("\x1b]0;")
    assert report["stats"]["clients"] >= 1 and len(report["workers"]) == 1


def test_inspect_fails_while_no_worker_answers(shop, command):
    with at.connect_sync(shop.address) as peer:
        worker = peer.call("who")["pid"]
    os.kill(worker, signal.SIGSTOP)
    try:
        status, _, errors = command("inspect", shop.address, "--timeout", 0.3)
    finally:
        os.kill(worker, signal.SIGCONT)
    assert (status, errors) == (1, f"aiotensor: {shop.address} did not answer in 0.3 s\n")


async def test_a_peers_error_or_nonsense_stays_one_line_of_text(command, monkeypatch):
    def refuse():
        raise ValueError("two\nlines \x1b[2J")

    service = at.Service()
    async with at.serve(service) as server:
        for describe, text in (refuse, r"two lines \x1b[2J"), (lambda: [1], "makes no sense"):
            monkeypatch.setattr(service, "describe", describe)
            status, _, errors = await asyncio.to_thread(command, "inspect", server.address)
            assert status == 1 and text in errors and errors[:-1].isprintable()


@pytest.fixture
def in_apps(monkeypatch, tmp_path):
    (tmp_path / "crashes.py").write_text("import a_missing_dependency\n")
    monkeypatch.chdir(APPS)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.delenv("AIOTENSOR_SECRET", raising=False)


@pytest.mark.parametrize(
    ("line", "status", "text"),
    [
        ("serve", 2, "Missing argument"),
        ("serve shop --wrkers 1", 2, "--workers"),
        ("serve shop --workers -1", 2, "--workers"),
        ("serve shop --devices 0", 2, "needs --workers"),
        ("serve shop --cert nowhere.pem", 2, "does not exist"),
        ("serve shop --cert shop.py", 2, "expected a PEM certificate"),
        ("serve shop --key shop.py", 2, "needs --cert"),
        ("serve shop --cert shop.py --no-tls", 2, "contradicts"),
        ("serve shop --metrics 9100", 2, "is not HOST:PORT"),
        ("serve shop --metrics :9100", 2, "is not HOST:PORT"),
        ("serve shop --metrics 127.0.0.1:99999", 2, "is not HOST:PORT"),
        ("serve shop --log-level loud", 2, "--log-level"),
        ("serve shpo:service", 1, "there is no module 'shpo'"),
        ("serve nowhere/shop.py:service", 1, "there is no file"),
        ("serve :service", 1, "write MODULE:service"),
        ("serve crashes:service", 1, "importing crashes raised ModuleNotFoundError"),
        ("serve shop:servce", 1, "did you mean 'service'?"),
        ("serve shop:who", 1, "must be an aiotensor.Service, but its type is function"),
        ("serve shop --init brokn", 1, "did you mean 'broken'?"),
        ("serve shop --init broken", 1, "broken raised FileNotFoundError: no weights at /nowhere"),
        ("serve shop --workers 1 --devices 99", 1, "can't use device 99"),
        ("serve shop --address 127.0.0.1:80", 1, "write unix://PATH or tcp://HOST:PORT"),
        ("serve shop --address tcp://127.0.0.1:0", 1, "on loopback too: set AIOTENSOR_SECRET"),
        ("serve shop --address unix://nowhere/socket", 1, "can't listen on unix://"),
        ("inspect unix://nowhere", 1, "can't reach unix://"),
        ("inspect unix://nowhere --ca shop.py", 2, "holds no PEM certificate"),
    ],
)
def test_a_mistake_gives_one_line(command, in_apps, line, status, text):
    found, out, errors = command(*line.split())
    assert (found, out, errors.count("\n")) == (status, "", 1)
    assert errors.startswith("aiotensor: ") and text in errors


def test_a_port_in_use_is_found_before_the_module_is_imported(command, in_apps, monkeypatch):
    monkeypatch.setenv("AIOTENSOR_SECRET", "open")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        status, _, errors = command("serve", "crashes", "--address", address)
    assert status == 1 and errors.startswith(f"aiotensor: can't listen on {address}: Address")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        status, _, errors = command("serve", "crashes", "--metrics", address)
    assert status == 1 and f"--metrics can't listen on {address}: Address" in errors


def test_debug_shows_the_traceback(command, in_apps, monkeypatch):
    monkeypatch.setenv("AIOTENSOR_DEBUG", "0")
    assert "import a_missing_dependency" in command("serve", "crashes", "--debug")[2]


def doctor(command):
    status, out, errors = command("doctor", "--json")
    assert out, errors
    return status, {each["check"]: (each["status"], each["detail"]) for each in json.loads(out)}


def test_doctor_says_what_works_and_why_the_rest_does_not(command, monkeypatch):
    async def broken():
        raise OSError("no clock")

    monkeypatch.setattr(checkup, "_timer", broken)
    takes = checkup._takes

    async def with_and_without_memfd(counter, target, sent):
        if counter != "shared_memory_bytes":
            return await takes(counter, target, sent)
        assert await takes(counter, target, sent) == segments.available()
        monkeypatch.setattr(segments, "available", lambda: False)
        async with at.connect(await at.rpc_call(target, checkup._listen, "s"), secret="s") as far:
            return await takes(counter, far, sent)

    monkeypatch.setattr(checkup, "_takes", with_and_without_memfd)
    status, found = doctor(command)
    assert status == 1 and found["fine timer"] == ("failed", "OSError: no clock")
    for check in "task-local state", "worker processes", "inline", "TCP":
        assert found[check][0] == "works"
    assert found["shared memory"][0] == "unavailable" and "no memfd" in found["shared memory"][1]
    if not torch.cuda.is_available():
        assert found["devices"][0] == found["CUDA IPC"][0] == "unavailable"


async def test_doctor_tries_each_device(sim_devices):
    sim_devices.auto = True
    assert "simulated backend awaited a kernel on privateuseone:0, " in await checkup._devices()


@pytest.mark.gpu
def test_doctor_on_a_gpu(command):
    pytest.importorskip("cupy")
    status, found = doctor(command)
    assert status == 0 and {status for status, _ in found.values()} == {"works"}, found
