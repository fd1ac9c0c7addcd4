"""What only a GPU can show of `graphs=True`. Each case has a process of its own."""

import asyncio
import logging
import threading
from logging.handlers import BufferingHandler

import pytest
import torch

import aiotensor as at
from tests.devices import in_fresh_process

MiB = 1 << 20


def warnings():
    logging.getLogger("aiotensor").addHandler(handler := BufferingHandler(1000))
    return handler.buffer


def served(fn, max_size=8, **options):
    """`fn` with graphs, and the sizes of the batches that Python ran."""
    runs = []

    @at.batched(max_size, graphs=True, **options)
    @at.offload
    @torch.inference_mode()
    def run(x):
        runs.append(len(x))
        return fn(x)

    return run, runs


def mlp(width=16):
    layers = torch.nn.Linear(16, width), torch.nn.GELU(), torch.nn.Linear(width, 4)
    return torch.nn.Sequential(*layers).cuda().eval()


async def agrees(run, fn, count=8, tolerance=1e-4):
    xs = torch.randn(count, 16)
    rows = torch.stack(await asyncio.gather(*map(run, xs)))
    with torch.inference_mode():
        torch.testing.assert_close(rows, fn(xs.cuda()), atol=tolerance, rtol=tolerance)


async def a_transformer_with_default_attention():
    from transformers import BertConfig, BertModel

    logged, shape = warnings(), {"hidden_size": 128, "num_hidden_layers": 2}
    model = BertModel(BertConfig(num_attention_heads=4, **shape)).cuda().half().eval()
    run, runs = served(lambda tokens: model(**tokens, return_dict=True), 2, pad=0)
    ids = [torch.randint(1000, (length,)) for length in (8, 3, 13, 16)]
    items = [{"input_ids": each, "attention_mask": torch.ones_like(each)} for each in ids]
    await run.warm_up(*items)
    assert len(runs) == 8
    for item, row in zip(items, await asyncio.gather(*map(run, items)), strict=True):
        with torch.inference_mode():
            alone = model(item["input_ids"][None].cuda()).last_hidden_state[0]
        torch.testing.assert_close(row.last_hidden_state[: len(alone)], alone, atol=0.02, rtol=0.02)
    assert (len(runs), logged) == (8, [])


async def compiled_and_autocast():
    logged, model = warnings(), mlp()
    compiled = torch.compile(model, dynamic=False)
    for fn in compiled, torch.autocast("cuda")(lambda x: model(x)):
        run, runs = served(fn)
        for _ in range(4):
            await agrees(run, fn, tolerance=2e-3)
            with torch.no_grad():
                model[0].weight.mul_(1.5)
        assert runs == [8, 8]
        model[0].bias = torch.nn.Parameter(model[0].bias + 1)
        await agrees(run, fn, tolerance=2e-3)
    run, runs = served(model)
    for dtype in torch.float16, torch.bfloat16, torch.float16:
        with torch.autocast("cuda", dtype):
            await agrees(run, model, tolerance=2e-2)
    assert (runs, logged) == ([8] * 4, [])


async def compiled_with_graphs_of_its_own():
    logged, model = warnings(), mlp()
    run, _ = served(torch.compile(model, mode="reduce-overhead", dynamic=False))
    for _ in range(4):
        await agrees(run, model)
    assert len(logged) == 1 and "torch.compile" in logged[0].getMessage()


async def other_threads_and_the_loop_go_on():
    logged, model, loop = warnings(), mlp(), asyncio.get_running_loop()

    async def meanwhile():
        def work():
            noise = torch.randn(64 * MiB, device="cuda")
            return noise.std().item(), torch.ones(MiB).pin_memory().cuda().sum().item()

        deviation, total = await at.to_thread(work)
        assert abs(deviation - 1) < 0.01 and total == MiB
        assert await at.to(await at.ready(torch.ones(1, device="cuda") + 1), "cpu") == 2

    def fn(x):
        hidden = model[0](x)
        if torch.cuda.is_current_stream_capturing():
            asyncio.run_coroutine_threadsafe(meanwhile(), loop).result(30)
        return model[1:](hidden)

    run, runs = served(fn)
    for _ in range(3):
        await agrees(run, model)
    assert (runs, logged) == ([8, 8], [])

    def synchronizing(x):  # CUDA refuses this, and ends the capture. The next try succeeds.
        def wait():
            with pytest.raises(RuntimeError):
                torch.cuda.synchronize()

        if len(runs) == 2:
            (thread := threading.Thread(target=wait)).start()
            thread.join()
        return model(x)

    run, runs = served(synchronizing)
    for _ in range(3):
        await agrees(run, model)
    assert (runs, logged) == ([8] * 4, [])

    run, _ = served(lambda x: x + torch.rand_like(x))
    assert len({(await run(torch.zeros(1))).item() for _ in range(4)}) == 4
    assert len(logged) == 1 and torch.randn(MiB, device="cuda").std() > 0.9


async def weights_that_are_moved_under_load():
    model, stop = mlp(1024), False
    run, runs = served(lambda x: model(x.to(model[0].weight.dtype)).float())
    x = torch.randn(16)
    expected = await run(x)

    async def caller():
        while not stop:
            torch.testing.assert_close(await run(x), expected, atol=0.01, rtol=0.01)

    callers = asyncio.gather(*(caller() for _ in range(24)))
    for change in (lambda: model.cpu().cuda()), model.double, model.float:
        await asyncio.sleep(0.3)
        while not run._fn._executor.is_idle():
            await asyncio.sleep(0)
        before = len(runs)
        change()
        torch.cuda.empty_cache()
        while len(runs) == before:
            await asyncio.sleep(0.01)
    stop = True
    await callers


async def memory_is_shared_and_comes_back():
    logged = warnings()

    def wide(x):
        return (x[:, :1] * torch.ones(8 * MiB, device="cuda")).mean(1, keepdim=True)

    def reserved():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved() // MiB

    run, _ = served(wide, 32)
    await run.warm_up(torch.ones(1))
    assert 1024 < reserved() < 1400  # Its sizes add up to 2,800 MiB.
    run.reset()
    assert reserved() < 64

    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(700 * MiB / total)
    for _ in range(4):
        rows = await asyncio.gather(*map(run, torch.arange(32.0).view(32, 1)))
        assert [row.item() for row in rows] == list(range(32))
    assert any("ran out of memory" in record.getMessage() for record in logged)


async def a_device_assert_in_a_replay():
    run, _ = served(torch.nn.Embedding(10, 4).cuda())
    await run.warm_up(torch.tensor(1))
    calls = map(run, torch.arange(5, 13))
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(error) for error in errors} == {at.DeviceError}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        a_transformer_with_default_attention,
        compiled_and_autocast,
        compiled_with_graphs_of_its_own,
        other_threads_and_the_loop_go_on,
        weights_that_are_moved_under_load,
        memory_is_shared_and_comes_back,
        a_device_assert_in_a_replay,
    ],
)
def test_in_a_fresh_process(case):
    in_fresh_process(case, TORCHINDUCTOR_COMPILE_THREADS="1")
