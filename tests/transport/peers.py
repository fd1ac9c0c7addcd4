"""Receivers for tests, and a server that runs in a process of its own."""

import asyncio
import json
import multiprocessing
import os
import resource
import time
from pathlib import Path

import torch
import uvloop

from aiotensor import _device, _transport
from aiotensor._codec import Part

KiB, MiB = 1 << 10, 1 << 20
SECRET = "a secret for tests"
ECHO, KEEP, ECHO_KEPT, METRICS, HOLD_LOOP, HOLD_GIL, FORK, ECHO_AND_EXIT = range(8)

# Children fork from one process that has imported torch, which saves two seconds each.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["aiotensor._transport", "uvloop"])


def part(tensor):
    return Part(tensor, tensor.numel() * tensor.element_size(), _device.backend.device_of(tensor))


def as_tensor(buffer):
    if isinstance(buffer, torch.Tensor):
        return buffer
    if not buffer:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(buffer, dtype=torch.uint8)


def noise(nbytes, seed=0):
    words = torch.empty(nbytes // 8 + 1, dtype=torch.int64)
    words.random_(-(2**63), None, generator=torch.Generator().manual_seed(seed))
    return words.view(torch.uint8)[:nbytes]


def raw(tensor):
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return flat.view(-1).view(torch.uint8)


async def until(condition, timeout=20):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.002)


def segments_mapped():
    """Each mapping counts, but for the one private page that goes with a receiver's."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = [line.split()[0].split("-") for line in lines if "memfd:aiotensor" in line]
    return sum(int(high, 16) - int(low, 16) > resource.getpagesize() for low, high in spans)


def metrics():
    return _transport.stats() | {
        "descriptors": len(os.listdir("/dev/fd")),
        "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KiB,
    }


class Collector:
    """Queues whatever a link reports."""

    def __init__(self, link):
        self.link = link
        self.queue = asyncio.Queue()
        self.lost = asyncio.get_running_loop().create_future()

    def message_received(self, kind, channel, meta, body, buffers):
        self.queue.put_nowait((kind, channel, meta, body, [as_tensor(b) for b in buffers]))

    def message_refused(self, kind, channel, error):
        self.queue.put_nowait(error)

    send_failed = message_refused

    def link_lost(self, error):
        self.lost.set_result(error)
        self.queue.put_nowait(error)

    def send(self, *tensors, kind=ECHO, channel=1, body=b"", copy=True):
        self.link.send(kind, channel, b"", body, [part(tensor) for tensor in tensors], copy)

    async def next(self):
        item = await asyncio.wait_for(self.queue.get(), 30)
        if isinstance(item, Exception):
            raise item
        return item

    async def tensors(self):
        return (await self.next())[4]

    async def echo(self, *tensors, **options):
        self.send(*tensors, **options)
        return await self.tensors()

    async def metrics(self):
        self.send(kind=METRICS)
        return json.loads((await self.next())[3])

    async def warm(self, *tensors, path="shared_memory_bytes"):
        """Echo until all the bytes leave by `path`."""
        for _ in range(200):
            before = _transport.stats()[path]
            await self.echo(*tensors)
            if _transport.stats()[path] - before >= sum(tensor.nbytes for tensor in tensors):
                return
            await asyncio.sleep(0.005)
        raise AssertionError(f"{path} was never used")


class Echo(Collector):
    """Does what a message's kind says."""

    def __init__(self, link):
        super().__init__(link)
        self.kept = []

    def message_received(self, kind, channel, meta, body, buffers):
        tensors = [as_tensor(buffer) for buffer in buffers]
        if kind == KEEP:
            self.kept += tensors
            tensors = []
        elif kind == ECHO_KEPT:
            tensors, self.kept = self.kept, []
        elif kind == METRICS:
            body = json.dumps(metrics()).encode()
        elif kind == HOLD_LOOP:
            time.sleep(float(body))
        elif kind == HOLD_GIL:
            hold_gil(float(body))
        elif kind == FORK:
            if not (pid := os.fork()):
                time.sleep(30)
                os._exit(0)
            body = b"%d" % pid
        if not self.link.closed:
            self.link.send(kind, channel, meta, body, [part(tensor) for tensor in tensors])
        if kind == ECHO_AND_EXIT:
            self.link.close()
            self.lost.add_done_callback(lambda _: os._exit(0))


def hold_gil(seconds):
    """One C call that computes for about this long, and lets no other thread run."""
    start = time.thread_time()
    sum(range(1_000_000))
    sum(range(int(1_000_000 * seconds / (time.thread_time() - start))))


async def connect(address, receiver=Collector, **options):
    made = []
    options.setdefault("secret", SECRET)
    await _transport.dial(address, lambda link: made.append(receiver(link)) or made[0], **options)
    return made[0]


def serve(pipe, address, prepare, options):
    async def main():
        listener = await _transport.listen(address, Echo, secret=SECRET, **options)
        pipe.send(str(listener.address))
        orphaned = asyncio.Event()
        asyncio.get_running_loop().add_reader(pipe.fileno(), orphaned.set)
        await orphaned.wait()

    torch.set_num_threads(1)
    if prepare is not None:
        prepare()
    uvloop.run(main())


class Server:
    """An `Echo` server in another process, which runs `prepare` first."""

    def __init__(self, address=None, prepare=None, context=processes, **options):
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, address, prepare, options))
        self.process.start()
        theirs.close()
        self.pid = self.process.pid
        self.address = self._pipe.recv()

    def kill(self):
        self.process.kill()
        self.process.join()
        self._pipe.close()
