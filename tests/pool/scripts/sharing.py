"""Whose a global is, and what it shares. Each case has globals of its own, and prints its name."""

import abc
import asyncio
import collections
import concurrent.futures
import functools
import gc
import logging
import os
import random
import signal
import threading
import traceback
import types
import weakref
from dataclasses import dataclass, field

import numpy as np
import torch
from torch.backends import cudnn

import aiotensor as at

cases = []
case = cases.append
service = at.Service()


async def refused(call, *words):
    try:
        await call
    except at.CodecError as error:
        assert all(word in str(error) for word in words), error
    else:
        raise AssertionError("it was not refused")


# Assignments

LEVEL, FLAG, NOTHING, DROPPED, UNTOUCHED = 1, True, None, "here", 1


class Base:
    shade = 0


class Config(Base):
    level = by_cls = by_type = by_setattr = dropped = follows = shade = 1

    @classmethod
    def assign(cls):
        cls.by_cls = 1
        Config.level = 1
        type(cls()).by_type = 1
        setattr(cls, "by_setattr", 1)  # noqa: B010
        del Config.dropped
        cls().follows = 1


def assign(really):
    global LEVEL, FLAG, NOTHING, DROPPED, UNTOUCHED
    if really:
        LEVEL, FLAG, NOTHING = 1, True, None
        del DROPPED
        Config.assign()
    else:
        UNTOUCHED = 1


def levels():
    try:
        dropped = DROPPED
    except NameError:
        dropped = "gone"
    return LEVEL, FLAG, NOTHING, dropped, UNTOUCHED


def attributes():
    return {k: v for k, v in vars(Config).items() if type(v) is int and k[0] != "_"}, Config.shade


@case
async def assigned(first, second, pool):
    global LEVEL, FLAG, NOTHING, DROPPED, UNTOUCHED
    for call in first, second:
        await call(levels)
        await call(attributes)
    await first(assign, True)
    LEVEL = FLAG = NOTHING = DROPPED = UNTOUCHED = 9
    names = ["level", "by_cls", "by_type", "by_setattr", "dropped", "follows"]
    for name in names:
        setattr(Config, name, 9)
    del Config.shade
    assert await first(levels) == (1, True, None, "gone", 9)
    assert await first(attributes) == (dict.fromkeys(names[:4], 1) | {"follows": 9}, 0)
    assert await second(levels) == (9,) * 5
    assert await second(attributes) == (dict.fromkeys(names, 9), 0)


# Changes in place

log, table, results = [], {"a": {1, 2}}, []
weights = torch.zeros(3)
rng, tally = random.Random(0), collections.Counter()
tallies = [tally]
net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout())


@case
async def changed_in_place(first, second, pool):
    global results, log, weights
    await first(lambda: (log.append("worker"), weights.add_(1), results.append(1)))
    await second(lambda: (log, weights))
    weights.sum(), weights.numpy(), weights.add_(1), weights.sub_(1)
    assert await first(lambda: (log, weights.tolist())) == (["worker"], [1, 1, 1])

    log.append("parent")
    weights.data.fill_(5)
    assert await second(lambda: (log, weights.tolist())) == (["parent"], [5, 5, 5])

    def read():
        return log

    await refused(first(read), "read uses the script's 'log'", "both")
    await refused(first(lambda: weights), "'weights'", "both")
    log, weights, results = ["anew"], weights.clone(), []
    assert await first(lambda: (log, weights.tolist(), results)) == (["anew"], [5, 5, 5], [])

    # One writes the flags and the other the weights.
    await first(lambda: net.eval().training)
    torch.nn.init.constant_(net[0].weight, 7)
    assert await first(lambda: (net.training, net[0].weight.item())) == (False, 7)
    del net[1]
    await second(lambda: len(net))
    net.extra = 1
    assert await second(lambda: (len(net), net.extra)) == (1, 1)
    del net.extra
    assert not await second(lambda: hasattr(net, "extra"))

    await second(lambda: (table, tallies, rng))
    table["a"].add(3)
    tally["x"] += 1
    rng.seed(1)
    assert await second(lambda: (table, tally)) == ({"a": {1, 2, 3}}, {"x": 1})
    assert await second(lambda: tallies[0] is tally)
    assert [await second(lambda: rng.random()) for _ in "ab"] == [rng.random() for _ in "ab"]


memo, state = {}, {"shift": 0, "gone": 0}
layer = torch.nn.BatchNorm1d(1)


class Sizes:
    @functools.cached_property
    def width(self):
        return 8


shape = Sizes()


def squared(n):
    return memo.setdefault(n, n * n) + shape.width


@case
async def changed_by_both_without_a_clash(first, second, pool):
    for n in 1, 2:
        assert await first(squared, n) == squared(n)
    squared(3)
    await first(squared, 4)
    assert await first(lambda: memo) == {1: 1, 2: 4, 3: 9, 4: 16}

    await first(lambda: state.update(lock=threading.Lock()))
    del state["gone"]
    for shift in 1, [2]:
        state["shift"] = shift
        assert await first(lambda: (list(state), state["shift"])) == (["shift", "lock"], shift)
    await first(lambda: state.update(shift=3))
    state["shift"] = 4
    await refused(first(lambda: state["shift"]), "'state'", "both")

    def run():
        return layer(torch.arange(2, dtype=torch.float32)[:, None]).tolist()

    for _ in range(2):
        assert await first(run) == run()
    await first(lambda: layer.eval().training)
    layer.momentum = 0.5
    assert await first(lambda: (layer.training, layer.momentum)) == (False, 0.5)


# Sharing

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)


def loss():
    return model(torch.ones(2, dtype=torch.float32)).pow(2).sum()


def step():
    optimizer.zero_grad()
    loss().backward()
    optimizer.step()


@case
async def trained(first, second, pool):
    global optimizer
    await first(lambda: loss().item())
    for call in first, second:
        for _ in range(3):
            await call(step)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)  # As a notebook's next cell does.
    await first(step)
    optimizer.param_groups[0]["lr"] = 0.1
    await first(step)
    got = await first(lambda: loss().item())

    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(3):
        step()
    for lr in 0.01, 0.1:
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        step()
    assert got == loss().item() and not torch.equal(model.bias, before["bias"])


grid = torch.zeros(4, 4)
row, column, as_array = grid[1], grid[:, 2], grid.numpy()
array = np.zeros((4, 4), order="F")
tail, as_tensor = array[2:, ::-1], torch.from_numpy(array)
embed, head = torch.nn.Embedding(3, 2), torch.nn.Linear(2, 3)
head.weight = embed.weight
transposed = embed.weight.T
common = []
left, right = {"items": common}, ({"items": common},)
options = types.SimpleNamespace(items=common)
whole = np.zeros(8)
part = torch.from_numpy(whole[:4])


@dataclass
class Holder:
    items: list = field(default_factory=list)
    everyone = common


holder = Holder(common)
fields = vars(holder)


def counter():
    n = 0

    def bump():
        nonlocal n
        n += 1

    return bump, lambda: n


bump, bumps = counter()
push = functools.partial(list.append, common)


@case
async def shared(first, second, pool):
    await first(lambda: row.add_(1))
    await first(lambda: column.add_(2))
    assert await first(lambda: (grid.sum().item(), as_array[1, 2])) == (12, 3)
    await second(lambda: as_array.fill(1))
    assert await second(lambda: row.tolist()) == [1] * 4
    await first(lambda: tail.fill(1))
    await first(lambda: as_tensor[:, 0].add_(1))
    assert await first(lambda: (array.sum(), tail[0, 3])) == (12, 2)
    await first(lambda: embed.weight.data.fill_(2))
    assert await first(lambda: (head.weight is embed.weight, transposed.sum().item())) == (True, 12)

    await first(lambda: left["items"].append(1))
    await first(push, 2)
    for read in (
        lambda: right[0]["items"],
        lambda: options.items,
        lambda: Holder.everyone,
        lambda: holder.items,
    ):
        assert await first(read) == [1, 2]
    await first(lambda: fields.update(more=1))
    assert await first(lambda: holder.more) == 1
    for _ in range(3):
        await first(bump)
    assert (await first(bumps), await second(bumps), bumps(), common) == (3, 0, 0, [])

    await first(lambda: part.add_(1))
    await refused(first(lambda: whole), "'whole'", "a part of its memory")


rows = [{"id": n, "tags": []} for n in range(2000)]
early, late, index = rows[1], rows[2]["tags"], {each["id"]: each for each in rows}


@case
async def shared_with_a_data_set(first, second, pool):
    await first(lambda: early["tags"].append("early"))
    await first(lambda: rows[2]["tags"].append("late"))
    assert await first(lambda: (late, rows[1]["tags"])) == (["late"], ["early"])
    assert await first(lambda: all(index[row["id"]] is row for row in rows))

    await second(lambda: late)
    rows.reverse()
    late.append("parent")
    assert await second(lambda: rows[-3]["tags"]) == ["parent"]
    assert await second(lambda: (late is rows[-3]["tags"], late)) == (True, ["parent"])
    await refused(first(lambda: late), "both")
    rows.append(torch.ones(1))
    assert await second(lambda: late is rows[-4]["tags"] is index[2]["tags"])


@dataclass(slots=True)
class Sample:
    tags: list

    def is_first(self):
        return self is first_sample


samples = [Sample([]) for _ in range(2000)]
first_sample = samples[0]


@case
async def shared_with_many_instances(first, second, pool):
    await first(lambda: samples[0].tags.append(1))
    assert await first(lambda: (first_sample.tags, samples[0].is_first())) == ([1], True)
    assert await second(lambda: first_sample.is_first() and first_sample is samples[0])
    await second(lambda: samples[5].tags.append(1))
    samples[5] = Sample([])
    await refused(second(lambda: samples[5].tags), "'samples'", "both")


records = [{"a": [n], "b": []} for n in range(200)]


@case
async def every_change_of_a_data_set_arrives(first, second, pool):
    row = records[5]
    for change in (
        lambda: None,
        lambda: row["a"].__setitem__(0, 5.0),
        lambda: row["b"].append(row["a"].pop()),
        lambda: row.update(c=row.pop("b")),
        lambda: records.append(Holder()),
        lambda: setattr(records[-1], "items", (1, [])),
        lambda: records[-1].items[1].append(2),
    ):
        change()
        assert await first(lambda: repr(records)) == repr(records)


class Box:
    pass


one, two, three = [], {}, Box()


def inside(obj):
    if isinstance(obj, Box | torch.nn.Module):
        return [value for name, value in sorted(vars(obj).items()) if name[0] == "k"]
    return list(
        obj.values() if isinstance(obj, dict) else obj if type(obj) in (list, tuple) else ()
    )


def reachable(*roots):
    found = {}
    for obj in (pending := list(roots)):
        if type(obj) is not int and (type(obj) is tuple or id(obj) not in found):
            found |= {} if type(obj) is tuple else {id(obj): obj}
            pending += inside(obj)
    return list(found.values())


def picture(*roots):
    """The same for graphs with the same values and the same sharing."""
    objects = reachable(*roots)
    places = {id(obj): place for place, obj in enumerate(objects)}

    def show(obj):
        return [*map(show, obj)] if type(obj) is tuple else places.get(id(obj), (obj,))

    return [
        (type(obj).__name__, obj.tolist() if hasattr(obj, "tolist") else show(tuple(inside(obj))))
        for obj in objects
    ]


@case
async def follows_random_changes(first, second, pool):
    global one
    chance = random.Random(4)
    kinds = [list, dict, Box, collections.Counter, collections.OrderedDict, torch.nn.Module]
    kinds += [lambda: torch.zeros(2), lambda: np.zeros(2), lambda: chance.randrange(9)]
    kinds += [lambda: [[] for _ in range(1000)]]
    reads = [lambda: picture(one), lambda: picture(two, three), lambda: picture(three, one, two)]
    for _ in range(100):
        objects = [
            obj for obj in reachable(one, two, three) if inside(obj) or chance.random() < 0.01
        ]
        target = chance.choice([obj for obj in objects if not hasattr(obj, "tolist")] + [one, two])
        other = chance.choice([*objects, three, *inside(target)[:9]])
        value = chance.choice([other, (other, 1), chance.choice(kinds)(), chance.choice(kinds)()])
        if type(target) is collections.Counter:  # Not even pickle takes one that holds itself.
            value = [value]
        name = f"k{chance.randrange(3)}"
        for obj in reachable(target)[:4]:
            if hasattr(obj, "tolist"):
                obj += 1
        if chance.random() < 0.05:
            one = [value]
        elif type(target) is list:
            target[chance.randrange(3) : 3] = [value]
        else:
            (target if isinstance(target, dict) else vars(target))[name] = value
        read = chance.choice(reads)
        assert await chance.choice([first, second])(read) == read()


served = torch.nn.Linear(1, 1, bias=False)
notes = []
served_weight, same_notes = served.weight, {"notes": notes}


def load(notes):
    global tuner
    notes.append("init")
    tuner = torch.optim.SGD(served.parameters(), lr=1)


@service.expose
def tune():
    served.weight.grad = torch.ones_like(served.weight)
    tuner.step()


@case
async def shared_with_the_service(first, second, pool):
    await first(lambda: served)
    torch.nn.init.constant_(served.weight, 5)
    await first(lambda: served)
    await first(tune)
    assert await first(lambda: (served_weight.item(), same_notes)) == (4, {"notes": ["init"]})

    async with at.spawn(1, service, init=functools.partial(load, notes)) as other:
        old = other[0]
        await at.rpc_call(other, tune)
        os.kill(old.pid, signal.SIGKILL)
        await old.wait_lost()
        for _ in range(2):
            await at.rpc_call(other, tune)
        got = await at.rpc_call(other, lambda: (served_weight.item(), same_notes))
        assert got == (3, {"notes": ["init"]})
    assert await first(lambda: served_weight.item()) == 4


# From worker to worker, and back

seen, scores = [], torch.zeros(1)


def see():
    seen.append(os.getpid())
    return seen


async def relay(other):
    see()
    return await at.rpc_call(other, see), await at.rpc_call(other, lambda: len(seen))


async def relay_scores(other):
    scores.add_(1)
    return await at.rpc_call(other, lambda: scores.item())


@case
async def passed_on(first, second, pool):
    assert await first(relay, pool[1]) == ([pool[1].pid], 1)
    await refused(first(relay_scores, pool[1]), "'scores'")
    await second(lambda: scores)
    assert await first(relay_scores, pool[1]) == 0
    function, made = await first(lambda: (see, lambda: seen))
    assert function is see and made() is seen and seen == []

    class Local:
        count = 0

    def count(instance):
        type(instance).count += 1
        return instance

    assert type(await first(count, Local())) is Local and Local.count == 0


# Kinds of code

lock = threading.Lock()
Point = collections.namedtuple("Point", "x y")


def locked():
    return lock.locked()


def outer():
    return locked()


@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@at.batched(max_size=8, max_wait=10)
@at.offload
@torch.no_grad()
def sizes(items):
    return [len(items)] * len(items)


class Shape(abc.ABC):
    __slots__ = ("size",)

    @abc.abstractmethod
    def area(self): ...


class Square(Shape):
    def __init__(self, size):
        super().__init__()
        self.size = size

    @property
    def area(self):
        return self.size**2


square, origin = Square(2), Point(0, [0])


@case
async def kinds_of_code(first, second, pool):
    await refused(first(outer), "locked uses the script's 'lock'")
    try:
        await at.spawn(1, init=outer)
    except at.CodecError as error:
        assert "locked uses the script's 'lock'" in str(error)
    assert await first(fibonacci, 30) == 832040
    assert await first(lambda: fibonacci.cache_info().currsize) == 31
    assert await asyncio.gather(*(first(sizes, n) for n in range(8))) == [8] * 8
    assert await first(lambda: (square.area, origin, isinstance(square, Shape))) == (
        4,
        origin,
        True,
    )
    square.size = 3
    assert (await first(lambda other: Square(square.area + other.area), Square(1))).size == 10
    assert await first(lambda: concurrent.futures.Future().done()) is False


@dataclass
class Cache:
    length: int = 0


steps = 0


def advance(cache, x):
    global steps
    steps += 1
    cache.length += 1
    return x + 1


def compiled():
    torch.compile(advance, backend="eager", fullgraph=True)(cache := Cache(), torch.ones(1))
    return cache.length, steps


@case
async def compiled_with_its_assignments(first, second, pool):
    assert [await first(compiled) for _ in "ab"] == [(1, 1), (1, 2)]


@case
async def nothing_is_kept(first, second, pool):
    global big, bigs
    big, bigs = torch.nn.Linear(1, 1), [{"x": torch.ones(1)}]
    await first(lambda: globals().update(refs=[weakref.ref(big.weight), weakref.ref(bigs[0]["x"])]))
    mine = weakref.ref(big.weight), weakref.ref(bigs[0]["x"])
    big = bigs = None
    assert mine[0]() is None
    gc.collect()
    assert mine[1]() is None
    alive = await first(lambda: (big, bigs, gc.collect(), [r() for r in globals()["refs"]])[-1])
    assert alive == [None, None]


def settings():
    backends = torch.backends
    return (
        torch.ones(1).dtype,
        torch.get_float32_matmul_precision(),
        (cudnn.benchmark, cudnn.deterministic, cudnn.conv.fp32_precision),
        backends.cuda.flash_sdp_enabled(),
        backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        backends.mkldnn.enabled,
        backends.mha.get_fastpath_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )


graded = torch.nn.Parameter(torch.zeros(1))


def gradient():
    return graded.grad and graded.grad.item()


def add_to_gradient():
    (graded * 7).sum().backward()
    return gradient()


def own_gradient():
    graded.grad = None
    return add_to_gradient()


@case
async def a_gradient_follows_the_parents_until_the_worker_sets_it(first, second, pool):
    assert await first(gradient) is None
    for expected in 1, 2:
        graded.sum().backward()
        assert await first(gradient) == expected
    for parents in 3, 4:
        assert await second(own_gradient) == 7
        graded.grad = torch.full_like(graded, parents)
        assert [await first(gradient), await second(gradient)] == [parents, 7]
    graded.grad = None
    assert await first(gradient) is None
    for expected in 8, 15:  # Both add to it in place, and the worker's stays its own.
        graded.sum().backward()
        assert await first(add_to_gradient) == expected


@case
async def torchs_settings(first, second, pool):
    assert await first(settings) == settings()


async def main():
    logging.getLogger("aiotensor").setLevel(logging.ERROR)
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("high")
    torch.use_deterministic_algorithms(True, warn_only=True)
    cudnn.benchmark = cudnn.deterministic = True
    cudnn.conv.fp32_precision = "ieee"
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.backends.mkldnn.enabled = False
    torch.backends.mha.set_fastpath_enabled(False)
    async with at.spawn(2, service, init=functools.partial(load, notes), devices="cpu") as pool:
        calls = [functools.partial(at.rpc_call, worker) for worker in pool]
        for each in cases:
            try:
                await each(*calls, pool)
                print(each.__name__)
            except Exception:
                traceback.print_exc()


at.run(main())
