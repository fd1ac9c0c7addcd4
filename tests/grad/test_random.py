"""Random programs of calls within calls give the gradients that one process gives."""

import asyncio

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotensor as at
from tests.grad import served

CALLER = 2
index = st.integers(0, 30)
local_step = st.fixed_dictionaries({"of": st.tuples(index, index, st.integers(0, 3))})


def with_calls(programs):
    call = {
        "to": st.integers(0, 1),
        "how": st.sampled_from(["run", "run_plain", "run_offloaded"]),
        "given": st.lists(index, min_size=1, max_size=3),
        "steps": programs,
    }
    return st.lists(local_step | st.fixed_dictionaries(call), min_size=1, max_size=3)


programs = with_calls(st.recursive(st.lists(local_step, max_size=3), with_calls, max_leaves=4))
passes = st.lists(
    st.tuples(programs, st.lists(index, min_size=1, max_size=3)), min_size=1, max_size=3
)


async def gradients_of(passes, weights, call, backward):
    inputs = [served.sample(0), served.sample(1), served.sample(2).detach()]

    async def one(steps, used):
        values = await served.run_steps(steps, inputs, weights, call)
        losses = [values[-1 - each % len(values)].square().sum() for each in used]
        await backward(inputs[0].sum(), *(loss for loss in losses if loss.requires_grad))

    await asyncio.gather(*(one(*each) for each in passes))
    return [each.grad for each in inputs + weights]


async def in_one_process(passes):
    weights = [served.weights_of(process) for process in range(3)]

    async def call(step, given):
        return await served.run_steps(step["steps"], given, weights[step["to"]], call)

    async def backward(*losses):
        torch.autograd.backward(losses)

    own = await gradients_of(passes, weights[CALLER], call, backward)
    return [own, *([each.grad for each in weights[process]] for process in range(2))]


async def in_three_processes(passes, addresses):
    weights, call = served.weights_of(CALLER), served.calling(addresses)
    own = await gradients_of(passes, weights, call, at.backward)
    peers = [await served.peer_at(address) for address in addresses]
    return [own, *[await at.rpc_call(peer, "take_gradients") for peer in peers]]


def test_random_programs(addresses):
    async def forget_gradients():
        for address in addresses:
            await at.rpc_call(await served.peer_at(address), "take_gradients")

    async def close():
        while served.here["peers"]:
            await (await served.here["peers"].popitem()[1]).aclose()

    @settings(max_examples=60, deadline=None, derandomize=True, database=None)
    @given(passes)
    def check(passes):
        got = runner.run(in_three_processes(passes, addresses))
        torch.testing.assert_close(got, runner.run(in_one_process(passes)))  # None is only None.

    with asyncio.Runner() as runner:
        try:
            runner.run(forget_gradients())
            check()
        finally:
            runner.run(close())
