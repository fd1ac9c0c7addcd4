"""Two hosts, as network namespaces that share one cable and reach nothing else."""

import asyncio
import ctypes
import functools
import os
import secrets
import shutil
import ssl
import subprocess
from contextlib import ExitStack

import pytest
import torch
import trustme

import aiotensor as at
from tests.dist import ranks
from tests.handles.test_examples import check_learner

ADDRESSES = "192.0.2.1", "192.0.2.2"
PORT = 29500


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"aiotensor-{secrets.token_hex(4)}" for _ in ADDRESSES]
    if shutil.which("ip") is None:
        pytest.skip("needs iproute2")
    with ExitStack() as cleanup:
        try:
            for name in names:
                ip(f"netns add {name}")
                cleanup.callback(ip, f"netns delete {name}")
            ip(f"link add name cable netns {names[0]} type veth peer name cable netns {names[1]}")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"may not make network namespaces: {error.stderr.decode().strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names


def move_to(host):
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    # No name server is in reach, so a look-up must not wait for one.
    os.environ.update(GLOO_SOCKET_IFNAME="cable", RES_OPTIONS="timeout:1 attempts:1")


def agent(rank, size, hosts, *program):
    move_to(hosts[rank])
    os.environ["AIOTENSOR_SECRET"] = "correct horse\n"
    place = f"--nnodes=2 --node-rank={rank} --master-addr={ADDRESSES[0]} --master-port={PORT}"
    if rank == 0 and "killed" in program:  # It would wait at its exit for the agent that failed.
        torch.distributed.elastic.agent.server.SimpleElasticAgent._exit_barrier = lambda _: None
    return ranks.agent(*place.split(), *program)


def test_a_rank_killed_on_another_host_is_a_clear_error(hosts):
    reports = ranks.launch(agent, 2, hosts, "-m", "tests.dist.worker", "killed")
    (output, succeeded), (_, other_succeeded) = ranks.results(reports)
    assert succeeded and not other_succeeded, output
    assert "got PeerLost: " in output and "rank 1" in output
    assert "by peer" in output
    assert "rank 0 has left" in output


def test_actors_on_two_hosts_share_a_replay_buffer(hosts):
    program = "--nproc-per-node=2", ranks.ROOT / "examples/learner.py", "--trusted-network"
    reports = ranks.launch(agent, 2, hosts, *program, limit=100)
    (output, succeeded), (other_output, other_succeeded) = ranks.results(reports)
    assert succeeded and other_succeeded, output + other_output
    check_learner(output, 3)


def without_an_agent(main, rank, size, hosts, *args):
    move_to(hosts[rank])
    os.environ.update(ranks.launcher_env(rank, size, PORT, hosts=2))
    os.environ.update(MASTER_ADDR=ADDRESSES[0], TORCHELASTIC_USE_AGENT_STORE="False")
    return main(rank, hosts, *args)


def on_hosts(main, hosts, *args):
    entry = functools.partial(without_an_agent, main)
    return ranks.results(ranks.launch(entry, 2, hosts, *args))


async def partitioned(rank, hosts, authority, certificate):
    with pytest.raises(at.AuthError, match="ssl="):
        await at.join(secret="s")
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(certificate)
    tls = server, ssl.create_default_context(cadata=authority)
    limits = at.Limits(heartbeat_timeout=1.5, close_timeout=1)
    async with at.join(secret="s", ssl=tls, timeout=4, limits=limits):
        big = await at.rpc_call(1 - rank, torch.arange, 100_000)
        assert torch.equal(big, torch.arange(100_000))
        call = at.rpc_call(1 - rank, asyncio.sleep, 60)
        await at.dist.barrier()
        if rank == 0:
            ip(f"-n {hosts[0]} link set cable down")
        else:
            with pytest.raises(at.PeerLost):
                await asyncio.shield(call)
        collective = at.dist.all_gather_object(rank)
        errors = await asyncio.gather(call, collective, return_exceptions=True)
    return [(type(error), str(error)) for error in errors]


def test_a_partition_fails_calls_and_collectives_and_lets_every_rank_leave(hosts, tmp_path):
    authority, certificate = trustme.CA(), tmp_path / "hosts.pem"
    authority.issue_cert(*ADDRESSES).private_key_and_cert_chain_pem.write_to_path(certificate)
    outcomes = on_hosts(partitioned, hosts, authority.cert_pem.bytes().decode(), certificate)
    for rank, ((lost, why), (failed, cause)) in enumerate(outcomes):
        assert lost is at.PeerLost and f"rank {1 - rank}" in why
        assert issubclass(failed, RuntimeError) and "timed out" in cause.lower()
