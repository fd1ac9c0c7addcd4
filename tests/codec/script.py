"""A script's own classes in calls, results, streams and errors: on a pool, and served from it."""

import io
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

import attrs
import msgspec
import pydantic
import torch
from PIL import Image

import aiotensor as at

T = TypeVar("T")


class Session:
    def __init__(self, name):
        self.name, self.lock = name, threading.Lock()

    def __eq__(self, other):
        return type(other) is Session and self.name == other.name


class Late(Session):
    pass


class Item(pydantic.BaseModel):
    size: int


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T]


class Row(msgspec.Struct):
    size: int


@attrs.define
class Tag:
    name: str


class Refused(Exception):
    def __init__(self, *, value):
        super().__init__("refused")
        self.value = value


at.register(Session, lambda session: session.name, Session)
at.register(torch.Generator, torch.Generator.get_state, lambda s: torch.Generator().set_state(s))

Value = Page[Item] | Row | Tag | Image.Image
service = at.Service()


@service.expose
def echo(value: Value) -> Value:
    return value


@service.expose
def repeat(value: Value) -> Iterator[Value]:
    yield value


@service.expose
def refuse(value: Value):
    raise Refused(value=value)


@service.expose
def made_there():
    return Session("there"), torch.Generator().manual_seed(5)


async def main():
    Image.new("RGB", (4, 4), "teal").save(file := io.BytesIO(), "JPEG")
    values = [Session("a"), Page[Item](items=[Item(size=1)]), Row(1), Tag("a"), Image.open(file)]
    async with (
        at.spawn(1, service) as pool,
        at.serve(pool) as server,
        at.connect(server.address, allow=[Refused]) as peer,
    ):
        for to in pool, peer:
            session, generator = await at.rpc_call(to, made_there)
            assert session == Session("there") and generator.initial_seed() == 5
            for value in values:
                assert await at.rpc_call(to, echo, value) == value
                assert [item async for item in at.rpc_stream(to, repeat, value)] == [value]
                error = None
                try:
                    await at.rpc_call(to, refuse, value)
                except Refused as caught:
                    error = caught
                assert error.value == value
        at.register(Late, lambda late: late.name, Late)
        assert (await at.rpc_call(pool, echo, Late("b"))).name == "b"
    print("done")


at.run(main())
