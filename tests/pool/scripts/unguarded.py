"""A script with no main guard. Its last part redefines names, as a notebook's cells do."""

import enum
import functools
import threading
from dataclasses import dataclass

import torch

import aiotensor as at

print("top level", flush=True)

service = at.Service()
model = None
state = {}
settings = {"shift": 0}
calls = 0
SCALE = 2
lock = threading.Lock()


class Colour(enum.Enum):
    RED = 1


@dataclass
class Job:
    x: torch.Tensor
    colour: Colour = Colour.RED


class Refused(Exception):
    pass


class Session:
    shared = None

    def answer(self):
        return model.weight.item(), Session.shared


@functools.cache
def token():
    return object()


def load():
    global model, only_there
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, 3)
    only_there = state["loaded"] = Session.shared = "by init"


@service.expose
@at.offload
@torch.inference_mode()
def predict(job: Job) -> Job:
    assert isinstance(job, Job) and job.colour is Colour.RED
    return Job(model(job.x))


def inspect():
    global calls
    calls += 1
    return model.weight.item(), state, only_there, calls


def refuse():
    raise Refused("no")


def change_model():
    global model
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, 5)


async def ask(other):
    job = await at.rpc_call(other, predict, Job(torch.ones(1)))
    return job.x.item(), await at.rpc_call(other, lambda: model.weight.item() * SCALE)


def helper(x):
    return x * SCALE + settings["shift"]


def compute(x):
    return helper(x)


async def main():
    global SCALE, helper, Session, model
    async with at.spawn(2, service, init=load) as pool:
        first, second = pool
        call = functools.partial(at.rpc_call, first)

        for name in predict, "predict":
            job = await call(name, Job(torch.ones(1)))
            assert type(job) is Job and job.x.item() == 3 and job.colour is Colour.RED
        for n in 1, 2:
            assert await call(inspect) == (3, {"loaded": "by init"}, "by init", n)
        async with at.remote(first, Session) as session:
            assert await at.rpc_call(session, "answer") == (3, "by init")
        assert await call(lambda: id(token())) == await call(lambda: id(token()))
        await call(print, "printed in a worker")
        (error,) = await call(lambda: [Refused("returned")])
        assert type(error) is Refused
        try:
            await call(refuse)
            raise AssertionError
        except Refused:
            pass
        try:
            await call(lambda: lock.locked())
            raise AssertionError
        except at.CodecError as error:
            assert "'lock'" in str(error), error

        # Neither a worker's neighbour nor its parent gets its state.
        await call(change_model)
        assert await call(ask, second) == (3, 6)
        assert await call(lambda: (inspect, Session)) is not None
        assert (model, state, calls, Session.shared) == (None, {}, 0, None)

        assert await call(compute, 1) == 2
        SCALE = 10
        assert await call(compute, 1) == 10
        settings["shift"] = 1
        assert await call(compute, 1) == 11

        def helper(x):
            return -x

        class Session:
            def answer(self):
                return "redefined", model.weight.item()

        model = "the parent's own"
        assert await call(compute, 1) == -1
        async with at.remote(first, Session) as session:
            assert await at.rpc_call(session, "answer") == ("redefined", 5)
    print("done")


at.run(main())
