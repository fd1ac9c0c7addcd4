"""Held requests leave in program order, however credit comes."""

import asyncio
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from aiotensor import Limits
from aiotensor._rpc import messages as m
from aiotensor._rpc.credit import SendQueue

requests = st.tuples(st.integers(1, 2), st.integers(0, 1), st.integers(0, 1), st.booleans())
"""A task, a remote object or 0, a priority, and whether the request is large."""
grants = st.sampled_from([m.CALLS, m.BYTES])
LARGE = m.SMALL + 1


async def channels_sent(steps):
    sent, limits = [], [0, 0]
    queue = SendQueue(Limits(), lambda *_: None, lambda _, error: sent.append(error))
    queue.attach(SimpleNamespace(closed=False, send=lambda _, channel, *__: sent.append(channel)))
    for lane in m.CALLS, m.BYTES:
        queue.granted(m.SUPPLY.pack(lane, 0))
    for channel, step in enumerate([*steps, *[m.CALLS, m.BYTES] * len(steps)]):
        if type(step) is int:
            limits[step] += LARGE if step == m.BYTES else 1
            queue.granted(m.SUPPLY.pack(step, limits[step]))
        else:
            task, remote, priority, large = step
            meta = m.encode_header(("f", 0.0, 1.0, remote, 1, task, None, priority))
            queue.send(m.CALL, channel, meta, bytes(LARGE if large else 1), [], True)
            queue.pump()
    return sent


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(requests | grants, max_size=12))
def test_all_leave_and_none_before_one_that_it_follows(steps):
    sent = asyncio.run(channels_sent(steps))
    assert sorted(sent) == [channel for channel, step in enumerate(steps) if type(step) is tuple]
    for at, first in enumerate(sent):
        for second in sent[at + 1 :]:
            (task, remote, priority, _), other = steps[first], steps[second]
            if priority == other[2] and (task == other[0] or remote == other[1] == 1):
                assert first < second
