"""The ways in which users wrap a function that gives a future."""

import asyncio
import functools

import pytest

import aiotensor as at


def plain(fn):
    @functools.wraps(fn)
    def wrapper(*args):
        return fn(*args)

    return wrapper


def coroutine(fn):
    async def wrapper(*args):
        return await fn(*args)

    return wrapper


def wait_for(fn):
    async def wrapper(*args):
        return await asyncio.wait_for(fn(*args), 60)

    return wrapper


def gather(fn):
    async def wrapper(*args):
        return (await asyncio.gather(fn(*args)))[0]

    return wrapper


WRAPPERS = {
    "bare": lambda fn: fn,
    "plain": plain,
    "partial": functools.partial,
    "coroutine": coroutine,
    "plain over coroutine": lambda fn: plain(coroutine(fn)),
    "wait_for": wait_for,
    "gather": gather,
    "task": lambda fn: lambda *args: asyncio.ensure_future(coroutine(fn)(*args)),
    "then": lambda fn: lambda *args: fn(*args).then(lambda value: value),
    "wrap": lambda fn: lambda *args: at.wrap(coroutine(fn)(*args)),
    "deep": lambda fn: wait_for(gather(wait_for(wait_for(coroutine(fn))))),
}
each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS.values(), ids=WRAPPERS)
