"""States as values, with no runtime: capturing them, and running code in them."""

import asyncio
import contextlib
import dataclasses
import functools
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aiotensor as at
from aiotensor._internals import fingerprint
from aiotensor._internals import modes as internals
from aiotensor._state import (
    capture,
    default_modes,
    isolate,
    refuse_mode_decorated_async,
    snapshot,
    start_task,
)
from aiotensor.testing import SimulatedDevices
from tests.state.support import CONTEXTS, FunctionSpy, hold, observe, observe_in, pause


def captured_in(context):
    with context():
        return capture()


@pytest.mark.parametrize("name", CONTEXTS)
def test_a_state_can_be_used_again_on_any_thread_and_in_any_other(name):
    state, expected = captured_in(CONTEXTS[name]), observe_in(CONTEXTS[name])
    with ThreadPoolExecutor(1) as thread:
        before = thread.submit(observe).result()
        assert thread.submit(state.call, observe).result() == expected
        assert thread.submit(observe).result() == before
    for other in CONTEXTS.values():
        with other():
            before = observe()
            assert state.call(observe) == expected
            with state.entered():
                assert observe() == expected
            assert observe() == before


def test_call_restores_whatever_the_function_did():
    def meddle(fn):
        torch.set_grad_enabled(False)
        FunctionSpy("left open").__enter__()
        sim.place((1, sim.placement()[1]))
        raise KeyError(fn)

    with SimulatedDevices() as sim:
        before = observe()
        with pytest.raises(KeyError, match="a keyword"):
            capture().call(meddle, fn="a keyword")
        assert observe() == before


def test_placed_changes_only_the_placement():
    with SimulatedDevices() as sim:
        with sim.use(sim.stream(1)):
            placement = sim.placement()
        state = captured_in(torch.no_grad).placed(placement)
        assert state.call(observe) == observe_in(torch.no_grad) | {"placement": placement}
        with sim.use(sim.stream(1)):
            assert state.placed(None).call(sim.current_device) == 0


def test_a_switch_keeps_no_mode_alive():
    with SimulatedDevices() as sim:
        elsewhere, mode = capture().placed(None), torch.overrides.BaseTorchFunctionMode()
        with mode, sim.use(sim.stream()):
            elsewhere.call(int)
        gone = weakref.ref(mode)
        del mode
        assert gone() is None


def test_neutral_has_default_modes_and_the_same_streams():
    with SimulatedDevices() as sim, sim.use(sim.stream(1)):
        default = observe()
        for context in CONTEXTS.values():
            with context():
                before = observe()
                with pytest.raises(KeyError), default_modes():
                    assert observe() == default | {"autocast dtype": before["autocast dtype"]}
                    raise KeyError
                assert observe() == before
        with pytest.raises(KeyError), default_modes():
            raise KeyError


def test_modes_are_equal_when_they_compute_alike():
    @dataclasses.dataclass
    class Unhashable(torch.overrides.BaseTorchFunctionMode):
        pass

    alike = ["no_grad", "inference", "bfloat16", "float16", "meta"]
    found = [captured_in(CONTEXTS[name]).modes for name in alike * 2]
    assert len(set(found)) == len(alike)
    assert len({captured_in(Unhashable).modes for _ in range(2)}) == 2


def test_isolated_coroutines_need_no_runtime():
    outside, inside = observe(), observe_in(torch.inference_mode)

    async def main():
        loop, state = asyncio.get_running_loop(), capture()
        task = start_task(hold(torch.inference_mode), state, loop=loop)
        assert "hold" in repr(task)
        assert await isolate(task, state) == ([inside] * 3, outside)
        task = start_task(hold(torch.inference_mode, 100), state, loop=loop)
        await pause(2)
        assert observe() == outside
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())
    assert observe() == outside


def test_dropping_isolated_work_closes_it_in_its_own_state():
    work = [isolate(hold(torch.inference_mode), capture())]
    work[0].send(None)
    with torch.no_grad():
        work.clear()
        assert not torch.is_grad_enabled()


DECORATORS = {
    "no_grad": [torch.no_grad, torch.no_grad()],
    "inference_mode": [torch.inference_mode, torch.inference_mode()],
    "autocast": [torch.autocast("cpu")],
}


@pytest.mark.parametrize("name", DECORATORS)
def test_a_mode_that_decorates_an_async_function_is_refused(name):
    async def handler():
        pass

    async def generator():
        yield

    def plain():
        pass

    def wrapped(fn):
        return functools.wraps(fn)(lambda: fn())

    refuse_mode_decorated_async(wrapped(handler))
    for decorate in DECORATORS[name]:
        refuse_mode_decorated_async(decorate(plain))
        for fn in decorate(handler), wrapped(decorate(handler)), decorate(wrapped(generator)):
            with pytest.raises(TypeError, match=rf"with torch\.{name}\("):
                refuse_mode_decorated_async(fn)


@pytest.mark.parametrize("private", ["_set_threaded", "_inference", "_hook_ban"])
def test_a_torch_that_has_changed_is_refused(monkeypatch, private):
    before = capture()
    with before.entered(), monkeypatch.context() as patch:
        patch.setattr(internals, private, lambda *args: None if "ban" in private else False)
        with pytest.raises(at.AiotensorError, match="the check of torch's modes failed"):
            internals.check_torch()
    assert capture().modes is before.modes


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch is always asked")
def test_torch_is_not_asked_again_until_a_mode_changes(monkeypatch):
    assert fingerprint.views() is not fingerprint.BLIND
    default, asked = internals.read_values(), []
    monkeypatch.setattr(snapshot, "read_values", lambda: asked.append(1) or internals.read_values())
    for values in default.variations():
        with internals._visiting(default, values):
            found = snapshot.read_modes()
            asked.clear()
            assert found.values == values
            assert snapshot.read_modes() is found
            assert not asked
        assert snapshot.read_modes().values == default


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch is always asked")
def test_torch_is_not_asked_again_after_a_forward_pass(monkeypatch):
    before = snapshot.read_modes()
    monkeypatch.setattr(snapshot, "read_values", pytest.fail)
    torch.ones(1, requires_grad=True).sin()
    found = snapshot.read_modes()
    monkeypatch.undo()
    assert found is before


def test_a_prepared_test_holds_exactly_in_its_state(sim_devices):
    contexts = [
        contextlib.nullcontext(),
        torch.no_grad(),
        torch.overrides.BaseTorchFunctionMode(),
        torch.overrides.BaseTorchFunctionMode(),
        sim_devices.use(sim_devices.stream(0)),
        sim_devices.use(sim_devices.stream(1)),
    ]
    tests = []
    for context in contexts:
        with context:
            tests.append(capture().prepare_test())
    for context in contexts * 2:
        with context:
            assert [holds() for holds in tests] == [other is context for other in contexts]
