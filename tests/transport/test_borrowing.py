"""With `copy=False`, what arrives is what the tensor held at the call, or nothing arrives."""

import asyncio
import pickle

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import aiotensor as at
from aiotensor._buffers.borrowed import borrow
from tests.transport.changes import CASES, SIZE
from tests.transport.peers import SECRET, MiB, until

service, runs = at.Service(), []


@service.expose
def extremes(x):
    runs.append(True)
    return float(x.min()), float(x.max())


@pytest.fixture
async def lender(address):
    async with (
        at.serve(service, address, secret=SECRET) as server,
        at.connect(server.address, secret=SECRET) as peer,
    ):
        await peer.ping()
        yield peer.with_options(copy=False)


async def exact_or_refused(call, may_refuse):
    runs.clear()
    try:
        assert await call == (1, 1)
    except at.CodecError as error:
        assert may_refuse and "was changed while copy=False" in str(error)
        assert not runs


@pytest.mark.parametrize("case", CASES)
async def test_a_changed_tensor_arrives_as_it_was_or_not_at_all(lender, case):
    make, change, may_refuse = CASES[case]
    for turns in 0, 2:  # On one host, the second call finds the buffer that the first asked for.
        tensor, other = make(SIZE)
        call = at.rpc_call(lender, "extremes", tensor)
        for _ in range(turns):
            await asyncio.sleep(0)
        change(tensor, other)
        del tensor, other
        await exact_or_refused(call, may_refuse)


async def test_an_array_arrives_as_it_was(lender):
    array = np.ones(SIZE, np.float32)
    call = at.rpc_call(lender, "extremes", array)
    array[-2] = 5
    assert await call == (1, 1)


async def test_a_changed_device_tensor_is_refused(sim_devices, lender):
    sim_devices.auto = True
    tensor = sim_devices.tensor(torch.ones(MiB))
    call = at.rpc_call(lender, "extremes", tensor)
    tensor.add_(1)
    await exact_or_refused(call, may_refuse=True)
    assert await at.rpc_call(lender, "extremes", tensor) == (2, 2)


async def test_what_torch_can_watch_is_not_copied_at_the_call(net):
    sender, _ = await net.pair("tcp://127.0.0.1:0")
    tensor = torch.empty(SIZE)
    tensor.numpy().fill(1)
    sender.send(tensor, copy=False)
    tensor.add_(1)
    with pytest.raises(at.CodecError, match="was changed"):
        await sender.next()


def test_a_loan_keeps_the_memory_and_nothing_else_does():
    tensor = torch.ones(SIZE)
    address, loans = tensor.data_ptr(), [borrow(tensor) for _ in range(3)]
    keepers = {StorageWeakRef(loan._keeper) for loan in loans}
    assert len(keepers) == 1 and tensor.data_ptr() == address
    assert torch.equal(pickle.loads(pickle.dumps(tensor)), loans[0].tensor)
    tensor.untyped_storage().resize_(0)
    assert loans[0].changed() and loans[0].tensor.min() == 1
    loans.clear()
    assert keepers.pop().expired()
    tensor.untyped_storage().resize_(4 * SIZE)
    assert borrow(tensor.fill_(2)).tensor.min() == 2


async def test_a_refused_tensor_is_let_go(net):
    sender, _ = await net.pair("tcp://127.0.0.1:0")
    tensor = torch.ones(SIZE)
    storage = StorageWeakRef(tensor.untyped_storage())
    sender.send(tensor, copy=False)
    tensor.add_(1)
    del tensor
    error = await sender.queue.get()
    await until(storage.expired)
    assert isinstance(error, at.CodecError)
