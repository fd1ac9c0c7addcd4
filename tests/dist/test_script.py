"""A script's code in a job."""

from tests.dist.ranks import ROOT, torchrun


def test_a_scripts_code_is_the_callees_own_with_its_globals():
    assert "rank 0 used its own" in torchrun("--nproc-per-node=2", ROOT / "tests/dist/script.py")
