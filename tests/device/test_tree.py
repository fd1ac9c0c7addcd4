import asyncio
import collections
import dataclasses
import threading

import pytest
import torch

from aiotensor._tree import Tree, find_arrays

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    item: object


class Plain:
    def __init__(self, item):
        self.item, self.me, self.lock = item, self, threading.Lock()

    def __getattr__(self, name):
        raise AttributeError(name)


HOLDERS = {
    "list": (lambda t: [0, [t]], lambda v: v[1][0]),
    "ordered dict": (lambda t: collections.OrderedDict(a=t), lambda v: v["a"]),
    "named tuple": (lambda t: Pair(1, t), lambda v: v.right),
    "deque": (lambda t: collections.deque([t]), lambda v: v[0]),
    "slots": (Frozen, lambda v: v.item),
    "cyclic object": (Plain, lambda v: v.me.item),
    "long list": (lambda t: [*range(100), t], lambda v: v[-1]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_tensors_are_found_and_replaced(name):
    hold, get = HOLDERS[name]
    old, new = torch.ones(1), torch.zeros(1)
    value = hold(old)
    assert [id(each) for each in find_arrays([value, value])] == [id(old)]
    rebuilt = Tree(value).rebuild({id(old): new})
    assert type(rebuilt) is type(value)
    assert get(rebuilt) is new
    assert get(value) is old


def test_what_holds_no_tensor_is_shared():
    old, other = torch.ones(1), [[1], Plain(None)]
    rebuilt = Tree({"a": old, "b": other, "c": old}).rebuild({id(old): old + 1})
    assert rebuilt["b"] is other
    assert rebuilt["a"] is rebuilt["c"]


def test_closures_subclasses_and_sparse_tensors():
    class Tagged(torch.Tensor):
        pass

    inner = torch.ones(1)
    tagged = torch.ones(2).as_subclass(Tagged)
    tagged.extra = lambda: inner
    found = {each.data_ptr() for each in find_arrays(tagged)}
    assert found == {tagged.data_ptr(), inner.data_ptr()}
    assert len(find_arrays(torch.eye(2).to_sparse())) == 2
    assert len(find_arrays(torch.eye(2).to_sparse_csr())) == 3


async def test_what_cannot_be_looked_into_is_passed_over():
    assert find_arrays([asyncio.get_running_loop(), torch, threading.Lock(), int, object()]) == []


def test_depth_is_no_limit():
    value = tensor = torch.ones(1)
    for _ in range(50_000):
        value = [value]
    assert find_arrays(value)[0] is tensor


class Wrapping(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


class Refusing(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *args, **kwargs):
        raise NotImplementedError


UNUSUAL = {
    "wrapper": Wrapping,
    "refusing": lambda x: x.as_subclass(Refusing),
    "nested": lambda x: torch.nested.as_nested_tensor(x),
    "quantized": lambda x: torch._make_per_tensor_quantized_tensor(x, 1.0, 0),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_tensor_is_found_as_plain_memory(name):
    value = UNUSUAL[name](torch.full((2, 3), 7, dtype=torch.uint8))
    for found in (find_arrays(value), find_arrays([value])):
        [memory] = found
        assert type(memory) is torch.Tensor
        assert not (memory.is_nested or memory.is_quantized)
        assert memory.flatten().tolist() == [7] * 6
        if name != "wrapper":
            with torch._C.DisableTorchFunctionSubclass():
                assert memory.data_ptr() == value.untyped_storage().data_ptr()
