"""What is refused, with no user code run."""

import asyncio
import collections
import contextlib
import os
import socket
import tempfile

import pytest
import torch
import trustme

import aiotensor as at
from tests.rpc import served
from tests.rpc.conftest import processes


@pytest.fixture(autouse=True)
async def nothing_ran(peer, monkeypatch):
    monkeypatch.delenv("AIOTENSOR_SECRET", raising=False)
    yield
    assert await at.rpc_call(peer, "take_log") == []


@pytest.mark.parametrize("secret", [None, "not the secret of the tests"])
async def test_a_missing_or_wrong_secret(server, secret):
    with pytest.raises(at.AuthError, match="secret"):
        await at.connect(server.addresses["tcp"], secret=secret, wait=60)
    async with at.Peer(server.addresses["tcp"], secret=secret) as eager:
        with pytest.raises(at.AuthError, match="secret"):
            await at.rpc_call(eager, "note", "ran")


def _call_as_nobody(address, pipe):
    connect = at.connect_sync  # Loaded while the files can still be read.
    os.setuid(65534)
    try:
        pipe.send(connect(address).call("note", "ran"))
    except Exception as error:
        pipe.send(error)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
async def test_another_user_on_a_unix_socket(start_server):
    with tempfile.TemporaryDirectory() as folder:
        server = start_server(address=f"unix://{folder}/socket")
        os.chmod(folder, 0o755)
        os.chmod(f"{folder}/socket", 0o777)
        ours, theirs = processes.Pipe()
        with ours, theirs:
            client = processes.Process(target=_call_as_nobody, args=(server.address, theirs))
            client.start()
            error = ours.recv()
            client.join()
        assert isinstance(error, at.AuthError)
        assert "user" in str(error)
        async with at.connect(server.address) as peer:
            assert await at.rpc_call(peer, "take_log") == []


async def test_an_unexposed_function(server, peer):
    for fn in "unexposed", served.unexposed, "echo.__globals__":
        with pytest.raises(at.AuthError, match="is not exposed"):
            await at.rpc_call(peer, fn)
    async with at.connect(server.address, trusted=True) as trusting:
        with pytest.raises(at.AuthError, match="trusted=True"):
            await at.rpc_call(trusting, served.unexposed)


@pytest.mark.parametrize("name", ["_reset", "__init__", "__class__", "secret", "callback", "value"])
async def test_anything_but_a_public_method(peer, name):
    async with at.remote(peer, "Counter") as counter:
        with pytest.raises(at.AuthError, match="not a public method"):
            await at.rpc_call(counter, name)


async def test_an_object_made_of_a_function(peer):
    with pytest.raises(TypeError, match="use rpc_call"):
        await at.remote(peer, "note", "ran")


@pytest.mark.parametrize("trusted", [False, True])
async def test_a_type_that_is_not_allowed(server, trusted):
    async with at.connect(server.address, allow=[served.Stranger], trusted=trusted) as peer:
        with pytest.raises(at.CodecError, match=r"allow=\[Stranger\]|trusted=True"):
            await at.rpc_call(peer, "note", served.Stranger())


@pytest.mark.parametrize("greeting", [b"", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n" * 3])
async def test_a_silent_client_or_another_protocol(start_server, greeting):
    server = start_server(limits=at.Limits(handshake_timeout=0.2))
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(20)
        client.connect(server.address.removeprefix("unix://"))
        client.sendall(greeting)
        with contextlib.suppress(ConnectionResetError):
            while client.recv(4096):
                pass
    async with at.connect(server.address) as peer:
        assert await at.rpc_call(peer, "take_log") == []


async def test_another_protocol_version(server, monkeypatch):
    monkeypatch.setattr("aiotensor._transport.handshake.VERSION", 99)
    with pytest.raises(at.AuthError, match="version"):
        await asyncio.wait_for(at.connect(server.address, wait=60), 20)


class Base(torch.nn.Module, trustme.Blob, collections.UserDict):
    def greet(self, value: served.Stranger | None = None):
        return value is None


class Model(Base):
    state_dict = torch.nn.Module.state_dict


@pytest.mark.parametrize("relayed", [False, True])
async def test_a_method_that_is_only_inherited_from_a_library(local, relayed):
    peer = await local(Model, trusted=relayed)
    if relayed:
        peer = await local(peer)
    assert list((await peer.describe())["exposed"]["Model"]["methods"]) == ["greet", "state_dict"]
    async with at.remote(peer, "Model") as model:
        assert await at.rpc_call(model, "state_dict") == {}
        assert await at.rpc_call(model, "greet")
        for name in "load_state_dict", "to", "apply", "write_to_path", "clear":
            with pytest.raises(at.AuthError, match=rf"only inherits.*`{name} = "):
                await at.rpc_call(model, name)


async def test_a_class_that_a_trusted_caller_sends_offers_all_its_methods(local):
    peer = await local(at.Service(), trusted=True)
    async with at.remote(peer, torch.nn.Linear, 1, 1) as linear:
        assert list(await at.rpc_call(linear, "state_dict")) == ["weight", "bias"]
