import asyncio
import concurrent.futures
import threading

import pytest
import torch

import aiotensor as at


@pytest.mark.parametrize("make", [torch.futures.Future, concurrent.futures.Future])
async def test_results_and_errors_from_other_threads(make):
    good, bad = make(), make()
    futures = at.wrap(good), at.wrap(bad)
    threading.Thread(target=good.set_result, args=(3,)).start()
    threading.Thread(target=bad.set_exception, args=(KeyError("k"),)).start()
    assert await futures[0] == 3
    with pytest.raises(KeyError):
        await futures[1]


async def test_cancellation_crosses_both_ways():
    for source in (concurrent.futures.Future(), asyncio.get_running_loop().create_future()):
        at.wrap(source).cancel()
        assert source.cancelled()
    source = concurrent.futures.Future()
    future = at.wrap(source)
    source.cancel()
    assert future.cancelled()


async def test_a_cancelled_wrapper_leaves_a_torch_future_usable():
    source = torch.futures.Future()
    at.wrap(source).cancel()
    source.set_result(1)
    assert source.wait() == 1


async def test_any_awaitable():
    class Awaitable:
        def __await__(self):
            yield
            return 4

    assert await at.wrap(Awaitable()) == 4


async def test_a_future_of_another_loop():
    made, finished = concurrent.futures.Future(), concurrent.futures.Future()

    async def elsewhere():
        made.set_result(at.ready().then(lambda _: asyncio.sleep(0.01, "far")))
        await asyncio.wrap_future(finished)

    thread = threading.Thread(target=asyncio.run, args=(elsewhere(),))
    thread.start()
    try:
        assert await at.wrap(made) == "far"
    finally:
        finished.set_result(None)
        thread.join()


async def test_a_plain_value_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match=r"aiotensor\.ready"):
        at.wrap(torch.ones(1))


async def test_to_torch():
    good, bad, cancelled = at.Future(), at.Future(), at.Future()
    bridged = [future.to_torch() for future in (good, bad, cancelled)]
    good.set_result(5)
    bad.set_exception(KeyError("k"))
    cancelled.cancel()
    assert await asyncio.to_thread(bridged[0].wait) == 5
    with pytest.raises(KeyError):
        bridged[1].wait()
    with pytest.raises(concurrent.futures.CancelledError):
        bridged[2].wait()


async def test_to_torch_never_hands_over_unfinished_work(rig):
    with rig.use(rig.stream()):
        x = rig.tensor([0.0])
        rig.hold()
        bridged = at.ready(x.fill_(7)).to_torch()
    asyncio.get_running_loop().call_later(0.02, rig.release)
    y = await asyncio.to_thread(lambda: bridged.wait() + 1)
    assert (await at.to(y, "cpu")).item() == 8
