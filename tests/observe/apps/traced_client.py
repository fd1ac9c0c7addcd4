"""Calls the shop at argv[1], each scene under a span of its name, and prints what was recorded.

Providers can be set only once in a process, so this is not the tests' own.
"""

import asyncio
import gc
import json
import sys
from contextlib import suppress

import torch

import aiotensor as at


async def until(condition):
    async with asyncio.timeout(20):
        while not await condition():
            await asyncio.sleep(0.005)


async def main(address):
    facts = {}
    async with at.connect(address) as peer:
        await at.rpc_call(peer, "echo", 0)
        at.stats()
        facts["imported unasked"] = "opentelemetry" in sys.modules

        import recording
        from opentelemetry import baggage, context, trace

        await at.rpc_call(peer, "echo", 0)
        facts["recording with no provider"] = "aiotensor._telemetry.spans" in sys.modules
        recorded = recording.start()
        scene = trace.get_tracer("client").start_as_current_span

        async def running():
            return (await peer.describe())["workers"][0]["calls_running"]

        async def idle():
            return not await running()

        with scene("call"):
            token = context.attach(baggage.set_baggage("customer", "ada"))
            facts["baggage"] = await at.rpc_call(peer, "in_thread")
            context.detach(token)
        with scene("error"), suppress(KeyError):
            await at.rpc_call(peer, "fail")
        with scene("refused"), suppress(at.AuthError):
            await at.rpc_call(peer, "nothing")
        with scene("cancelled"):
            call = at.rpc_call(peer, "wait")
            await until(running)
            call.cancel()
        await until(idle)
        with scene("deadline"), suppress(at.DeadlineExceeded):
            await at.rpc_call(peer.with_options(timeout=0.3), "wait")
        with scene("stream"):
            async with at.rpc_stream(peer, "count", 3) as items:
                assert [item async for item in items] == [0, 1, 2]
        with scene("stream error"), suppress(ValueError):
            async with at.rpc_stream(peer, "count", 3, then_fail=True) as items:
                [item async for item in items]
        with scene("stream left"):
            async with at.rpc_stream(peer, "count", 10**9) as items:
                await anext(items)
        with scene("object"):
            async with at.remote(peer, "Basket") as basket:
                await at.rpc_call(basket, "add", 1)
        with scene("batch"):
            await asyncio.gather(*(at.rpc_call(peer, "double", torch.ones(1)) for _ in range(4)))
        with scene("blocking"):

            def call_blocking():
                with at.connect_sync(address) as blocking:
                    blocking.call("echo", 1)

            await at.to_thread(call_blocking)
        with scene("serving"):
            relay = await at.serve(peer)
        async with relay, at.connect(relay.address) as near:
            with scene("relay"):
                await at.rpc_call(near, "echo", 1)
            with scene("made up"):
                calls = [at.rpc_call(near, f"made-up-{i}") for i in range(2)]
                calls[0].cancel()
                await asyncio.gather(*calls, return_exceptions=True)
        with scene("unsent"), suppress(at.PeerLost):
            await at.rpc_call(near, "echo", 1)

        facts["unseen"] = unseen = []
        asyncio.get_running_loop().set_exception_handler(lambda _, e: unseen.append(e["message"]))
        await asyncio.wait([at.rpc_call(peer, "fail")])
        await asyncio.sleep(0)
        gc.collect()

        await until(idle)
        facts["metrics"] = await asyncio.to_thread(recorded.metrics)
        facts["spans"] = recorded.spans() + await at.rpc_call(peer, "take_spans")
    print(json.dumps(facts))


at.run(main(sys.argv[1]))
