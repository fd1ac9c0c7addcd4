"""Ways for a program with a pool to end. The argument names one."""

import asyncio
import os
import signal
import sys
import threading
import time
import warnings

import aiotensor as at


def thread():
    loop, pools = asyncio.new_event_loop(), []
    spawner = threading.Thread(target=lambda: pools.append(loop.run_until_complete(at.spawn(1))))
    spawner.start()
    spawner.join()

    async def ask():
        return await at.rpc_call(pools[0], os.getpid)

    warnings.simplefilter("ignore", DeprecationWarning)
    if not (fork := os.fork()):
        time.sleep(100)
        os._exit(0)
    worker = loop.run_until_complete(ask())
    assert not pools[0].stats()["worker_restarts"]
    print(worker, fork, flush=True)
    time.sleep(100)


def interrupted():
    # A suite that runs as a shell's background job inherits SIGINT as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)

    async def main():
        async with at.spawn(1) as pool:
            worker = pool[0]
            try:
                print(worker.pid, flush=True)
                await at.rpc_call(pool, asyncio.sleep, 100)
            finally:
                await worker.ping()
                print("the worker still answers")

    try:
        at.run(main())
    except KeyboardInterrupt:
        print("interrupted")


def unclosed():
    async def main():
        pool = await at.spawn(1)
        print(await at.rpc_call(pool, os.getpid))
        return pool[0].pid

    assert not os.path.exists(f"/proc/{at.run(main())}")
    # Nothing cancels this loop's tasks. That it is left open is this script's own doing.
    warnings.simplefilter("ignore", ResourceWarning)
    asyncio.new_event_loop().run_until_complete(main())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
