"""Exits while three handlers' threads run on, and one that is still wanted has yet to end."""

import asyncio
import atexit
import sys
import threading
import time

import torch

import aiotensor as at

service = at.Service()
begun, exiting = threading.Semaphore(0), threading.Event()


@service.expose
@at.offload
def block():
    begun.release()
    threading.Event().wait()


@service.expose
@at.offload(concurrency=1)
def compute():
    begun.release()
    while True:  # Coming back from torch as the interpreter ends would abort the process.
        torch.ones(64, 64).matrix_exp()


@service.expose
async def block_in_asyncio():
    await asyncio.to_thread(block.__wrapped__)


def wanted():
    exiting.wait()
    time.sleep(1.3)  # Longer than a stuck call is waited for.
    print("wanted work ended")


async def main():
    async with at.serve(service) as server, at.connect(server.address) as peer:
        calls = [at.rpc_call(peer, name) for name in service.handlers]
        for _ in calls:
            await at.to_thread(begun.acquire)
        for call in calls:
            call.cancel()
        while at.stats()["stuck_calls"] < 3:
            await asyncio.sleep(0.01)
        print("3 stuck")
    at.to_thread(wanted)


atexit.register(print, "exit handler")
at.run(main())
exiting.set()
sys.exit(3)
