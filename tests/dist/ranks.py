"""Ranks as real processes, forked from one server that has imported torch once."""

import asyncio
import functools
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.run

import aiotensor as at

forks = multiprocessing.get_context("forkserver")
forks.set_forkserver_preload(
    [
        "pytest",
        "hypothesis",
        "torch.distributed.run",
        "torch._dynamo",
        "aiotensor.dist._job",
        "aiotensor._pool.worker",
        "aiotensor.testing",
    ]
)

_pipes = []

ROOT = Path(__file__).parents[2]
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


@contextmanager
def launcher_store():
    """The store of torchrun's agent, but on loopback alone. Yields its port.

    An agent in this process takes it over, where it would otherwise listen on every interface.
    """
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    yield port
    del store


def launcher_env(rank, size, port, hosts=1):
    per_host = size // hosts
    variables = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": rank % per_host,
        "LOCAL_WORLD_SIZE": per_host,
        "GROUP_RANK": rank // per_host,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
    }
    return {name: str(value) for name, value in variables.items()}


def _main(fn, rank, size, args, env, pipe):
    os.environ.pop("AIOTENSOR_SECRET", None)
    os.environ.update(GLOO_SOCKET_IFNAME=LOOPBACK, **env)
    torch.set_num_threads(1)
    _pipes.append(pipe)
    try:
        result = fn(rank, size, *args)
        report("returned", at.run(result) if asyncio.iscoroutine(result) else result)
    except BaseException:
        report("raised", traceback.format_exc())


def report(name, value):
    """In a rank: tell the test something at once, in case this rank never ends."""
    _pipes[0].send((name, value))


def launch(fn, size, *args, env=lambda rank: {}, limit=60):
    """Run `fn(rank, size, *args)` in each rank. Returns what each has reported, by name."""
    reports, readers = [{} for _ in range(size)], {}
    with ExitStack() as cleanup:
        for rank in range(size):
            reader, writer = forks.Pipe(duplex=False)
            process = forks.Process(target=_main, args=(fn, rank, size, args, env(rank), writer))
            process.start()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
            cleanup.callback(_stop_agent, process)
            writer.close()
            readers[cleanup.enter_context(reader)] = rank
        deadline = time.monotonic() + limit
        while readers and (ready := wait(readers, max(deadline - time.monotonic(), 0))):
            for reader in ready:
                try:
                    name, value = reader.recv()
                except EOFError:
                    del readers[reader]
                    continue
                reports[readers[reader]][name] = value
                if name == "raised":
                    deadline = min(deadline, time.monotonic() + 10)
    for rank in readers.values():
        reports[rank].setdefault("raised", "it hung")
    return reports


def results(reports):
    """What each rank returned, or "died". Fails the test with every rank's error."""
    errors = [f"rank {rank}: {r['raised']}" for rank, r in enumerate(reports) if "raised" in r]
    assert not errors, "\n".join(errors)
    return [each.get("returned", "died") for each in reports]


def in_job(fn, size, *args, hosts=1):
    """Run `fn` in ranks with the environment that torchrun gives."""
    with launcher_store() as port:
        env = functools.partial(launcher_env, size=size, port=port, hosts=hosts)
        return results(launch(fn, size, *args, env=env))


def start_group(backend, rank, size, folder, timeout=20):
    """Start the default group. Returns its store, by which ranks can signal past the group."""
    store = dist.FileStore(os.path.join(folder, "store"), size)
    dist.init_process_group(backend, None, timedelta(seconds=timeout), size, rank, store)
    return dist.FileStore(os.path.join(folder, "signals"), -1)


def _grouped(rank, size, fn, folder):
    return fn(rank, size, start_group("gloo", rank, size, folder))


def in_group(fn, size):
    """Run `fn(rank, size, signals)` in ranks that have a Gloo group."""
    with tempfile.TemporaryDirectory() as folder:
        return results(launch(_grouped, size, fn, folder))


async def signalled(signals, *keys):
    while not signals.check(list(keys)):
        await asyncio.sleep(0.005)


def _stop_agent(process):
    """torchrun ends its workers on SIGTERM, but can't on SIGKILL."""
    process.terminate()
    process.join(2)


def agent(*arguments):
    """Be torchrun. Returns what it and its workers wrote, and whether they succeeded."""
    os.environ.update(PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryDirectory() as logs:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
        try:
            torch.distributed.run.main([f"--log-dir={logs}", *map(str, arguments)])
            succeeded = True
        except Exception:
            traceback.print_exc()
            succeeded = False
        output.seek(0)
        return output.read(), succeeded


def _agent_on_loopback(rank, size, *arguments):
    with launcher_store() as port:
        return agent("--master-addr=127.0.0.1", f"--master-port={port}", *arguments)


def torchrun(*arguments):
    """The output of a successful torchrun."""
    [(output, succeeded)] = results(launch(_agent_on_loopback, 1, *arguments, limit=100))
    assert succeeded, output
    return output
