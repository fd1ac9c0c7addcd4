"""What a faulty peer may send about graphs: each gets an error, and nothing else changes."""

import asyncio

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import aiotensor as at
from aiotensor._codec import Codec
from aiotensor._codec.small import marked
from aiotensor._codec.wire import FULL_TENSOR, TENSOR
from aiotensor._rpc import messages as m
from aiotensor._rpc.caller import Call
from aiotensor._rpc.client import request
from aiotensor._rpc.crossing import Edges, End
from aiotensor._rpc.kept_graphs import KeptGraph
from tests.grad.served import layer, sample, weights_of

GOOD = torch.ones(2, 3, dtype=torch.float64)


def send(peer, *args, kind=m.CALL, **fields):
    make = type("Forged", (Call,), {"_grad": m.BACKWARD, **fields})
    return request(make, kind, peer.with_options(grad=False), "backward", args, {})


async def reply_and_channel(peer):
    call = at.rpc_call(peer, "forward", sample())
    return await call, call._channel


async def nothing_changed(peer, reply):
    assert await at.rpc_call(peer, "take_gradients") == [None] * 3
    await at.backward(reply.sum())
    weight = weights_of(0)[0]
    (layer(sample(), weight) * 2).sum().backward()
    torch.testing.assert_close((await at.rpc_call(peer, "take_gradients"))[0], weight.grad)


async def test_a_graph_is_its_connections_alone(peer, addresses):
    reply, channel = await reply_and_channel(peer)
    async with at.connect(addresses[0]) as other:
        with pytest.raises(at.AuthError, match="this connection has no such graph"):
            await send(other, channel, {0: GOOD}, False, 1)
        other._route().tell(m.CANCEL, channel)
        await other.ping()
    await nothing_changed(peer, reply)
    with pytest.raises(at.AuthError, match="freed by an earlier backward"):
        await send(peer, channel, {0: GOOD}, False, 1)


@pytest.mark.parametrize(
    ("gradients", "text"),
    [
        ({0: GOOD[:1]}, r"shape \[1, 3\] and torch.float64, but its tensor has shape \[2, 3\]"),
        ({0: GOOD.expand(5, 2, 3)}, r"shape \[5, 2, 3\]"),
        ({0: GOOD.float()}, "torch.float32, but"),
        ({0: GOOD.to("meta")}, "not a tensor with data"),
        ({0: None}, "not a tensor with data"),
        ({0: GOOD, 1: GOOD}, "for no tensor of 'forward'"),
        ({-1: GOOD}, "for no tensor"),
        ([GOOD], "damaged"),
    ],
)
async def test_a_wrong_gradient(peer, gradients, text):
    reply, channel = await reply_and_channel(peer)
    with pytest.raises(at.CodecError, match=text):
        await send(peer, channel, gradients, False, 1)
    await nothing_changed(peer, reply)


async def test_a_wrong_gradient_from_the_callee(training, monkeypatch):
    def double(x):
        return x * 2

    def arrive(self, tensor, number):
        return Edges.arrive(self, tensor.expand(5, 2, 3).clone(), number)

    monkeypatch.setattr(KeptGraph, "arrive", arrive)
    reply = await at.rpc_call(await training(double), double, x := sample())
    with pytest.raises(at.CodecError, match=r"gradient 0 of 'double' has shape \[5, 2, 3\]"):
        await at.backward(reply.sum())
    assert x.grad is None


@pytest.mark.parametrize(
    ("limit", "value", "most"), [("max_objects", 3, 3), ("max_queued_bytes", 5 << 19, 2)]
)
async def test_graphs_count_against_their_own_connections_limits(training, limit, value, most):
    weight = torch.nn.Parameter(torch.ones(1 << 20, dtype=torch.float64))

    def grow(x):
        """It saves the weight, which is there anyway, and 1 MiB more."""
        return (x.sum() * weight)[: 1 << 17].tanh().sum()

    # An older torch doesn't show what is saved, and there the arguments' bytes count.
    x = sample() if torch.__version__ >= "2.11" else torch.ones(1 << 18, requires_grad=True)
    peer = await training(grow, limits=at.Limits(**{limit: value}))
    replies = [await at.rpc_call(peer, grow, x) for _ in range(most)]
    with pytest.raises(at.AiotensorError, match=f"graphs \\({limit}\\) for one connection"):
        await at.rpc_call(peer, grow, x)
    assert at.stats()["kept_graphs"] == most
    async with at.connect(peer.server.address) as other:
        assert (await at.rpc_call(other.with_options(grad=True), grow, x)).requires_grad
    await at.backward(replies.pop())
    assert (await at.rpc_call(peer, grow, x)).requires_grad


def ones(shape, dtype, sparse, grad):
    tensor = torch.ones(shape, dtype=dtype)
    tensor = tensor.to_sparse() if sparse else tensor
    return tensor.requires_grad_(grad and dtype.is_floating_point)


tensors = st.builds(
    ones,
    st.sampled_from([(2, 3), (3,), (), (0, 3), (2, 3, 1)]),
    st.sampled_from([torch.float64, torch.float32, torch.int64]),
    st.booleans(),
    st.booleans(),
)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | tensors,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.integers(-1, 1), inner),
    max_leaves=4,
)


def test_fuzzed_requests_are_answered_and_change_nothing_unless_they_are_valid(addresses):
    async def attempt(changes, length, grad, kind, flips):
        reply, channel = await reply_and_channel(peer)
        arguments = [channel, {0: GOOD}, True, 1, None]
        for place, value in changes.items():
            arguments[place] = value

        def encode(caller, value):
            body, parts = caller.codec.encode(value)
            body = bytearray(body)
            for place, byte in flips:
                body[place % len(body)] = byte
            return bytes(body), parts

        try:
            await send(
                peer, *arguments[:length], kind=kind, _grad=grad, _encode=staticmethod(encode)
            )
        except (at.CodecError, at.AuthError, at.Overloaded):
            await nothing_changed(peer, reply)
        else:
            assert (kind, grad) == (m.CALL, m.BACKWARD)
            await at.rpc_call(peer, "take_gradients")

    @settings(max_examples=150, deadline=None, derandomize=True, database=None)
    @given(
        st.dictionaries(st.integers(0, 3), anything, max_size=1),
        st.sampled_from([4] * 6 + [0, 3, 5]),
        st.sampled_from([m.BACKWARD] * 6 + [m.FORWARD, -1, 3]),
        st.sampled_from([m.CALL] * 9 + [m.STREAM, m.CREATE, m.PING]),
        st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=1),
    )
    def check(changes, length, grad, kind, flips):
        runner.run(attempt(changes, length, grad, kind, flips))

    async def connect():
        peer = await at.connect(addresses[0], timeout=30)
        await at.rpc_call(peer, "take_gradients")
        return peer

    with asyncio.Runner() as runner:
        connected = runner.run(connect())
        peer = connected.with_options(grad=True)
        try:
            check()
        finally:
            runner.run(connected.aclose())


@pytest.mark.parametrize("place", [-1, 1.5, "3", 3])
def test_a_tensors_place_in_a_graph_is_checked(place):
    dtype = "int32" if place == 3 else "float32"
    body = marked([[dtype, [1], bytes(4), None, TENSOR], None, place, {}, FULL_TENSOR])
    with pytest.raises(at.CodecError, match=r"autograd is not valid|can't require a gradient"):
        Codec().across(Edges(End())).decode(body, [])
