"""The examples on a pool. `tests/dist/test_hosts.py` runs the learner under torchrun."""

import re
import runpy
import sys
from contextlib import redirect_stdout
from io import StringIO

from tests.dist import ranks


def run(rank, size, name):
    sys.argv[:] = [path := str(ranks.ROOT / "examples" / name)]
    with redirect_stdout(output := StringIO()):
        runpy.run_path(path, run_name="__main__")
    return output.getvalue()


def output_of(name):
    return ranks.results(ranks.launch(run, 1, name, limit=100))[0]


def check_learner(output, actors):
    first, last = map(float, re.search(r"win rate (\S+) -> (\S+)", output).groups())
    assert first < 0.6 and last > 0.75
    assert f"{actors} actors put {actors * 41 * 256} games in one buffer" in output


def test_actors_share_a_replay_buffer():
    check_learner(output_of("learner.py"), 2)


def test_a_parameter_server_trains_as_one_process_does():
    output = output_of("parameter_server.py")
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert last < 0.8 * first
    assert "2 trainers reached the weights of one process" in output
