"""A worker's log records, in its parent."""

import logging
import time
from functools import partial

import pytest

import aiotensor as at
from tests.pool import served
from tests.pool.support import until

pytestmark = pytest.mark.usefixtures("forked_workers")


async def test_records_reach_the_parents_handlers_at_its_levels(caplog, tmp_path):
    own, common = tmp_path / "own", tmp_path / "common"
    logging.getLogger("app.common").addHandler(handler := logging.FileHandler(common))
    try:
        async with at.spawn(1, init=partial(served.log_to_files, own, common)) as pool:
            log, pid = partial(at.rpc_call, pool, served.log), pool[0].pid
            await log("app", logging.INFO, "only for the worker's file")
            with caplog.at_level(logging.DEBUG, "app"):
                await log("app.deep", logging.DEBUG, "now wanted")
                await until(lambda: "now wanted" in caplog.messages)
            await log("app.deep", logging.DEBUG, "unwanted again")
            await log("app.common", logging.WARNING, "once")
            await at.rpc_call(pool, served.log_an_error)
    finally:
        logging.getLogger("app.common").removeHandler(handler)
        handler.close()
    *others, error = caplog.records
    assert [record.getMessage() for record in others] == ["from init", "now wanted", "once"]
    assert (error.process, error.processName, error.funcName) == (pid, "worker-0", "log_an_error")
    assert error.getMessage().endswith("of 5%") and "KeyError: 'k'" in caplog.text
    assert error.sizes == [1, 2] and "lock" in error.lock
    assert common.read_text() == "once\n"
    assert own.read_text().startswith("from init\nonly for the worker's file\nnow wanted\nonce\n")


async def test_a_parent_that_is_busy_neither_stops_a_worker_nor_loses_its_records(caplog, tmp_path):
    done = tmp_path / "done"
    async with at.spawn(1) as pool:
        call = at.rpc_call(pool, served.log_many, 1000, done)
        deadline = time.monotonic() + 60
        while not done.exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        await call
        await until(lambda: len(caplog.records) == 1000)
    assert [int(text.split()[0]) for text in caplog.messages] == list(range(1000))
