"""What a worker gets of its parent's process: torch's settings, modules and seeds."""

import importlib
import os
import random
import signal
import sys

import numpy as np
import pytest
import torch

import aiotensor as at
from aiotensor._internals import backend_settings
from aiotensor._pool import inherited

service = at.Service()


@service.expose
def settings():
    return (
        torch.ones(1).dtype,
        torch.backends.cudnn.benchmark,
        torch.backends.cuda.matmul.fp32_precision,
        torch.are_deterministic_algorithms_enabled(),
    )


@service.expose
def value_in(module: str):
    return importlib.import_module(module).value


async def ask(other):
    return await at.rpc_call(other, "settings")


def use_half():
    torch.set_default_dtype(torch.float16)


def draw():
    return torch.rand(1).item(), random.random(), np.random.rand()


async def replace(pool):
    old = pool[0]
    os.kill(old.pid, signal.SIGKILL)
    await old.wait_lost()


@pytest.fixture(autouse=True)
def restored():
    before = backend_settings.read_settings()
    yield
    backend_settings.write_settings(before)


def test_a_setting_changed_after_spawn_reaches_every_worker(forked_workers):
    async def main():
        async with at.spawn(2, service, devices="cpu") as pool:
            assert await at.rpc_call(pool[0], settings) == settings()
            torch.set_default_dtype(torch.float64)
            torch.backends.cudnn.benchmark = True
            assert await at.rpc_call(pool[0], settings) == settings()
            assert await at.rpc_call(pool[0], ask, pool[1]) == settings()
            torch.backends.cuda.matmul.fp32_precision = "tf32"
            assert await at.rpc_call(pool[1], settings) == settings()
            await replace(pool)
            assert await at.rpc_call(pool[0], settings) == settings()

    at.run(main())


def test_a_change_that_is_taken_back_leaves_what_init_set(forked_workers):
    async def main():
        async with at.spawn(1, service, init=use_half, devices="cpu") as pool:
            torch.backends.cudnn.benchmark = True
            assert (await at.rpc_call(pool, settings))[:2] == (torch.float16, True)
            for parents, workers in (torch.float64,) * 2, (torch.float32, torch.float16):
                torch.set_default_dtype(parents)
                assert (await at.rpc_call(pool, settings))[0] == workers

    at.run(main())


@pytest.mark.filterwarnings("ignore")
def test_a_change_of_any_setting_is_noticed():
    others = {torch.float32: torch.float64, "none": "ieee", "tf32": "ieee", "highest": "high"}
    before, noticed = backend_settings.read_settings(), 0
    for name, value in before.items():
        other = (
            not value
            if type(value) is bool
            else others.get(str(value) if type(value) is list else value)
        )
        if other is None or "'all'" in name:
            continue
        watch = backend_settings.SettingsWatch()
        assert not watch.changed()
        try:
            backend_settings.write_settings({name: other})
        except (RuntimeError, ValueError):  # This machine lacks it.
            continue
        if backend_settings.read_settings() != before:
            assert watch.changed(), name
            noticed += 1
        backend_settings.write_settings(before)
    assert noticed > 20


def test_a_module_found_after_spawn(forked_workers, tmp_path, monkeypatch):
    for name in "on_path", "off_path":
        (tmp_path / name).mkdir()
        (tmp_path / name / f"module_{name}.py").write_text(f"value = {name!r}")

    async def main():
        async with at.spawn(1, service, devices="cpu") as pool:
            monkeypatch.syspath_prepend(tmp_path / "on_path")
            assert await at.rpc_call(pool, value_in, "module_on_path") == "on_path"
            with monkeypatch.context() as briefly:
                briefly.syspath_prepend(tmp_path / "off_path")
                importlib.import_module("module_off_path")
            await replace(pool)
            assert await at.rpc_call(pool, value_in, "module_off_path") == "off_path"

    try:
        at.run(main())
    finally:
        sys.modules.pop("module_off_path", None)


def test_a_seeded_program_repeats_but_no_two_workers_do(forked_workers, monkeypatch):
    def seed():
        torch.manual_seed(0), random.seed(0), np.random.seed(0)

    async def program():
        monkeypatch.setattr(inherited, "_spawned", 0)  # As in a new process.
        seed()
        async with at.spawn(2, devices="cpu") as pool, at.spawn(1, devices="cpu") as other:
            drawn = [await at.rpc_call(worker, draw) for worker in (*pool, other)]
            await replace(pool)
            return [draw(), *drawn, await at.rpc_call(pool[0], draw)]

    first = at.run(program())
    assert at.run(program()) == first
    assert len({number for numbers in first for number in numbers}) == 15
    seed()
    assert draw() == first[0]
