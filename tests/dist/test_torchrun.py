"""The examples, and a restart, under the real torchrun."""

import re

from tests.dist.ranks import ROOT, torchrun


def numbers(pattern, output):
    return map(float, re.search(pattern.replace("#", r"([\d.]+)"), output).groups())


def test_compressed_gradients_match_the_stock_hooks():
    output = torchrun("--nproc-per-node=2", ROOT / "examples/ddp_hook.py")
    first, last = numbers("loss # -> #", output)
    [error] = numbers("at most # steps", output)
    assert last < first / 4
    assert 0 < error <= 0.501  # Rounding moves a value by half a step at most.


def test_join_works_again_after_a_restart():
    output = torchrun(
        "--nproc-per-node=2", "--max-restarts=1", "-m", "tests.dist.worker", "restart"
    )
    for attempt in (0, 1):
        for rank in (0, 1):
            assert f"attempt {attempt} works on rank {rank}" in output
