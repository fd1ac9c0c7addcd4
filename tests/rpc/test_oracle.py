"""Random programs of concurrent calls give each surviving caller what the same calls give in a row.

The functions under test reuse their outputs, change their inputs and share futures. The oracle is
the same arithmetic on plain numbers, in the order in which the log says that the calls ran.
"""

import asyncio
import itertools
import random

import pytest
import torch

import aiotensor as at
from tests.wrappers import WRAPPERS

TCP = {"address": "tcp://127.0.0.1:0", "secret": "a secret for this test"}
SIZES = [1, 1, 1, 5_000, 40_000]
FATES = ["waits"] * 5 + ["times out", "is cancelled"]


class Model:
    def __init__(self, rng):
        self.started, self.added = [], []
        self.weights = [torch.zeros(20_000) for _ in range(3)]
        self.output, self.rows = torch.zeros(max(SIZES)), [[0] for _ in range(4)]
        self.loads = {}
        wrappers = list(WRAPPERS.values())
        self.functions = {
            "add": rng.choice(wrappers)(self.add),
            "double": rng.choice(wrappers)(self.double),
            "negate": at.batched(4)(rng.choice(wrappers)(self.negate)),
            "square": at.batched(4)(rng.choice(wrappers)(self.square)),
            "note": self.note,
            "anote": self.anote,
            "load": self.load,
        }

    @at.offload
    def add(self, x):
        self.added.append(number := int(x[0]))
        for weight in self.weights:
            weight.add_(number)
        return self.weights

    @at.offload
    def double(self, x):
        return torch.mul(x, 2, out=self.output[: len(x)])

    @at.offload
    def negate(self, xs):
        if (xs.neg_() % 7 == 0).any():
            raise ValueError("a multiple of seven")
        return self.output[: len(xs)].copy_(xs[:, 0])

    @at.offload
    def square(self, lists):
        for row, numbers in zip(self.rows, lists, strict=False):
            row[0] = numbers.pop() ** 2
        if any(row[0] % 49 == 0 for row in self.rows[: len(lists)]):
            raise ValueError("a multiple of seven")
        return self.rows[: len(lists)]

    def note(self, x):
        self.started.append(int(x[0]))

    async def anote(self, x):
        self.note(x)

    def load(self, x):
        key = int(x[0]) % 3
        if key not in self.loads:
            self.loads[key] = asyncio.ensure_future(asyncio.sleep(0.02, key))
        return self.loads[key]

    def expected(self, name, number):
        if name in ("negate", "square") and number % 7 == 0:
            return ValueError
        if name == "add":
            return sum(self.added[: self.added.index(number) + 1])
        return {
            "double": 2 * number,
            "negate": -number,
            "square": number**2,
            "load": number % 3,
        }.get(name)


def number_in(result):
    """The one number that fills a result."""
    if isinstance(result, list):
        result = torch.cat([torch.as_tensor(each).flatten() for each in result])
    return result.unique().item() if isinstance(result, torch.Tensor) else result


@pytest.mark.parametrize("route", [None, {}, TCP], ids=["local", "unix", "tcp"])
@pytest.mark.parametrize("seed", range(12))
async def test_a_random_program(seed, route):
    rng, numbers = random.Random(seed), itertools.count(1)
    model, service = Model(rng), at.Service()
    for name, function in model.functions.items():
        service.expose(function, name=name)
    names = list(model.functions)[: 4 if route is None else None]
    outcomes, made_by = {}, {}

    async def read(name, number, call):
        try:
            outcomes[name, number] = number_in(await call())
        except ValueError:
            outcomes[name, number] = ValueError
        except (TimeoutError, at.Overloaded):
            pass

    async def client(peer, rng):
        buffers, readers = {size: torch.zeros(size) for size in SIZES}, []
        for _ in range(25):
            name, fate, number = rng.choice(names), rng.choice(FATES), next(numbers)
            argument = [number] if name == "square" else buffers[rng.choice(SIZES)].fill_(number)
            timeout = rng.uniform(0, 0.004) if fate == "times out" else 60
            if route is not None:
                sent = at.rpc_call(peer.with_options(timeout=timeout), name, argument)
                call = lambda sent=sent: sent  # noqa: E731
            else:  # Only a batch captures its arguments, and this call is made by another task.
                own = argument if name == "square" else argument.clone()
                function = model.functions[name]
                call = lambda f=function, x=own, t=timeout: asyncio.wait_for(f(x), t)  # noqa: E731
            made_by[number] = asyncio.current_task(), name, fate
            readers.append(asyncio.create_task(read(name, number, call)))
            for _ in range(rng.randrange(3) + (fate == "is cancelled")):
                await asyncio.sleep(rng.choice([0, 0, 0.001]))
            if fate == "is cancelled":
                readers[-1].cancel()
        for outcome in await asyncio.gather(*readers, return_exceptions=True):
            assert outcome is None or type(outcome) is asyncio.CancelledError

    async with (
        at.serve(service, **route or {}) as server,
        at.connect(server.address, secret=TCP["secret"]) as one,
        at.connect(server.address, secret=TCP["secret"]) as other,
    ):
        peers = [one, other] * 3
        await asyncio.gather(*(client(peer, random.Random(rng.random())) for peer in peers))
    await asyncio.gather(*model.loads.values())

    assert outcomes == {call: model.expected(*call) for call in outcomes}
    assert len(set(model.added)) == len(model.added)
    for number, (_, name, fate) in made_by.items():
        assert fate != "waits" or (name, number) in outcomes
    for task in {task for task, _, _ in made_by.values()}:
        own = [number for number in model.started if made_by[number][0] is task]
        assert own == sorted(own)
