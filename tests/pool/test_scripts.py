"""Pools in programs of their own: code in `__main__`, signals, and the program's end."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.pool.support import running

SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture
def start(tmp_path):
    started = []

    def start(name, *arguments, path=()):
        environment = {
            **os.environ,
            "TMPDIR": str(tmp_path),
            "PYTHONPATH": os.pathsep.join([*map(str, path), *sys.path]),
            "PYTHONWARNINGS": "always::ResourceWarning",
        }
        environment.pop("PYTHONUNBUFFERED", None)
        started.append(
            subprocess.Popen(
                [sys.executable, SCRIPTS / name, *arguments],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                env=environment,
                start_new_session=True,
            )
        )
        return started[-1]

    yield start
    for program in started:
        with program:
            program.kill()
    assert not [path for path in tmp_path.iterdir() if "aiotensor" in path.name]


def assert_ends(pids):
    deadline = time.monotonic() + 30
    while any(map(running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_script_with_no_guard_and_a_notebooks_redefinitions(start):
    program = start("unguarded.py")
    assert program.communicate() == ("top level\nprinted in a worker\ndone\n", "")
    assert program.returncode == 0


@pytest.mark.parametrize("name", ["sharing.py", "ordinary.py"])
def test_each_case_of_a_script_holds_in_a_worker(start, name):
    program = start(name)
    out, errors = program.communicate()
    assert (program.returncode, errors) == (0, "")
    assert len(out.split()) == (SCRIPTS / name).read_text().count("\n@case\n")


def test_a_system_with_no_memfd_timerfd_or_abstract_sockets(start):
    program = start("portable.py", path=[SCRIPTS / "no_extras"])
    out, errors = program.communicate()
    assert (program.returncode, out) == (0, "done\n"), errors
    [replaced] = errors.splitlines()
    assert "is being replaced" in replaced


def test_workers_outlive_the_spawning_thread_but_not_a_killed_parent(start):
    program = start("endings.py", "thread")
    worker, fork = map(int, program.stdout.readline().split())
    try:
        os.kill(worker, signal.SIGSTOP)
        program.kill()
        assert_ends([worker])
        assert running(fork)
    finally:
        os.kill(fork, signal.SIGKILL)


def test_ctrl_c_reaches_the_parent_alone(start):
    program = start("endings.py", "interrupted")
    worker = int(program.stdout.readline())
    os.killpg(program.pid, signal.SIGINT)
    assert program.communicate() == ("the worker still answers\ninterrupted\n", "")
    assert not running(worker)


def test_pools_that_are_never_closed_end_quietly(start):
    program = start("endings.py", "unclosed")
    out, errors = program.communicate()
    assert (program.returncode, errors) == (0, "")
    assert len(out.split()) == 2
    assert not any(running(int(pid)) for pid in out.split())


def test_a_scripts_code_runs_in_a_workers_children(start):
    out, errors = start("children.py").communicate(timeout=110)
    assert out == "True [[0.0, 5.0, 10.0, 15.0]] torch.float64\n" * 2, errors
