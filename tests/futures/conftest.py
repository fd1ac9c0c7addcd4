import asyncio

import pytest

import aiotensor as at


@pytest.fixture
async def runtime():
    async with at.runtime():
        yield


@pytest.fixture
async def logged():
    """What the loop is told of errors that nobody saw."""
    seen = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: seen.append(context))
    return seen
