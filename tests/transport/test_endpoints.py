"""Who gets in, and what a listener leaves behind."""

import asyncio
import os
import resource
import socket
import ssl
import stat
import sys
import threading
from pathlib import Path

import pytest
import torch

from aiotensor import AuthError, Overloaded, PeerLost
from aiotensor._internals import memory_maps
from aiotensor._transport import Limits, handshake, stats
from tests.transport.peers import SECRET, Echo, MiB, noise, until

TCP = "tcp://127.0.0.1:0"


async def test_secrets(net, monkeypatch):
    monkeypatch.delenv("AIOTENSOR_SECRET", raising=False)
    with pytest.raises(AuthError, match="needs a secret"):
        await net.listen(TCP, secret=None)
    listener = await net.listen(TCP)
    for secret, reason in (None, "needs a secret"), ("\n", "needs a secret"), ("x", "differ"):
        with pytest.raises(AuthError, match=reason):
            await net.connect(listener, secret=secret)
    assert not net.accepted
    monkeypatch.setenv("AIOTENSOR_SECRET", SECRET + "\n")
    await net.connect(listener, secret=None)
    await net.connect(listener, secret=SECRET.encode())
    assert len(net.accepted) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_secret_saved_with_a_byte_order_mark(net, monkeypatch, encoding):
    listener = await net.listen(TCP)
    monkeypatch.setenv("AIOTENSOR_SECRET", f"\ufeff{SECRET}\r")
    for secret in None, f"\ufeff{SECRET}\r\n", f"{SECRET}\r\n".encode(encoding):
        await net.connect(listener, secret=secret)
    assert len(net.accepted) == 3
    with pytest.raises(AuthError, match="needs a secret"):
        await net.connect(listener, secret="\r\n".encode(encoding))


async def test_leaving_loopback_needs_a_word_on_tls(net):
    with pytest.raises(AuthError, match="ssl=False if the network is trusted"):
        await net.listen("tcp://0.0.0.0:0")
    port = (await net.listen(TCP)).address.port
    with pytest.raises(AuthError, match="not a loopback address"):
        await net.connect(f"tcp://0.0.0.0:{port}")
    await net.connect(f"tcp://0.0.0.0:{port}", ssl=False)


async def test_tls_must_match_at_both_ends(net, tls):
    secure, plain = await net.listen(TCP, ssl=tls[0]), await net.listen(TCP)
    with pytest.raises(AuthError, match="speaks TLS"):
        await net.connect(secure)
    with pytest.raises(AuthError, match="check ssl= at both ends"):
        await net.connect(plain, ssl=tls[1])
    with pytest.raises(AuthError, match="certificate"):
        await net.connect(secure, ssl=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    with pytest.raises(AuthError, match="secrets differ"):
        await net.connect(secure, ssl=tls[1], secret="x")
    assert not net.accepted


@pytest.mark.parametrize("host", ["LOCALHOST", "[::1]"])
async def test_hosts(net, host):
    try:
        listener = await net.listen(f"tcp://{host}:0", Echo)
    except OSError:
        pytest.skip(f"this machine has no {host}")
    client = await net.connect(str(listener.address))
    assert await client.echo() == []


async def test_strangers_are_turned_away_and_others_served(net):
    listener = await net.listen(TCP, Echo, limits=Limits(handshake_timeout=0.3))
    port = listener.address.port
    silent, silent_writer = await asyncio.open_connection("127.0.0.1", port)
    http, http_writer = await asyncio.open_connection("127.0.0.1", port)
    http_writer.write(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
    assert await http.read(4) == handshake.MAGIC
    assert await (await net.connect(listener)).echo() == []
    assert await asyncio.wait_for(silent.read(), 10) == b""
    assert len(net.accepted) == 1
    silent_writer.close()
    http_writer.close()


async def test_dialling_something_else(net):
    def answer(reader, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writers.append(writer)

    writers = []
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        address = f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with pytest.raises(AuthError, match="not aiotensor: it began with b'HTTP'"):
            await net.connect(address)
        writers[0].close()
    with pytest.raises(PeerLost) as caught:
        await net.connect(address)
    assert not caught.value.maybe_ran
    assert isinstance(caught.value.__cause__, ConnectionRefusedError)


@pytest.mark.skipif(os.geteuid() != 0 or sys.platform != "linux", reason="needs a second user")
async def test_another_user_is_refused_at_both_ends(net):
    listener = await net.listen()
    with socket.socket(socket.AF_UNIX) as sock:
        os.seteuid(54321)
        try:
            sock.connect(listener.address.socket_name)
            theirs = await net.listen()
        finally:
            os.seteuid(0)
        sock.setblocking(False)
        sock.send(next(handshake.as_client(b"", 1)))
        reply = await asyncio.get_running_loop().sock_recv(sock, 100)
    assert reply[6] == handshake.Verdict.OTHER_USER
    with pytest.raises(AuthError, match="another user"):
        await net.connect(theirs)
    assert not net.accepted


async def test_socket_files(net, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    dead = net.server(f"unix://{path}")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(OSError, match="in use"):
        await net.listen(dead.address)
    dead.kill()
    listener = await net.listen(dead.address)
    await net.connect(listener)
    listener.close()
    assert not path.exists()
    path.write_text("mine")
    with pytest.raises(OSError, match="can't listen on"):
        await net.listen(dead.address)
    assert path.read_text() == "mine"


async def test_a_system_without_linuxs_extras(net, monkeypatch):
    monkeypatch.setattr(memory_maps, "HAVE_MEMFD", False)
    monkeypatch.delattr(socket, "SO_PEERCRED", raising=False)
    listener = await net.listen(None, Echo)
    directory = Path(listener.address.path).parent
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    client, tensor, before = await net.connect(listener), noise(3 * MiB), stats()
    for _ in range(3):
        assert torch.equal((await client.echo(tensor))[0], tensor)
    assert stats()["shared_memory_bytes"] == before["shared_memory_bytes"]
    listener.close()
    assert not directory.exists()


async def test_a_full_server_says_so_until_someone_leaves(net):
    listener = await net.listen(limits=Limits(max_connections=2))
    results = await asyncio.gather(
        *(net.connect(listener) for _ in "12345"), return_exceptions=True
    )
    assert sum(isinstance(result, Overloaded) for result in results) == 3
    net.dialled[0].link.close()
    await until(lambda: any(end.link.closed for end in net.accepted))
    await net.connect(listener)


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 1200, reason="few descriptors")
async def test_a_thousand_connections_take_no_thread_or_buffer_each(net):
    server = net.server()
    first = await net.connect(server)
    before, threads = await first.metrics(), threading.active_count()
    clients = await asyncio.gather(*(net.connect(server) for _ in range(1000)))
    assert await asyncio.gather(*(client.echo() for client in clients)) == [[]] * 1000
    after = await first.metrics()
    assert after["links"] == 1001
    assert after["descriptors"] == before["descriptors"] + 1000
    assert after["peak"] - before["peak"] < 40 * MiB
    assert threading.active_count() <= threads
