"""The fault run, short. `python -m benchmarks.faults` is the long one."""

import sys

import pytest

import aiotensor as at
from benchmarks import faults

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_nothing_hangs_goes_wrong_runs_twice_or_leaks(capfd):
    quick = faults.FAULTS[:7]  # The others take seconds each, and tests/pool has them.
    report = at.run(faults.run(calls=3000, faults=len(quick), seed=0, workers=2))
    assert report.problems == []
    assert "Traceback" not in capfd.readouterr().err
    assert set(report.faults) == set(quick)
    assert report.outcomes["right"] > 2000
    assert report.outcomes["PeerLost"] and report.outcomes["cancelled"] and report.restarts


def test_the_audit_sees_runs_that_callers_were_not_told_of(tmp_path):
    traffic = faults.Traffic(faults.Report(), tmp_path / "ledger", seed=0)
    for runs in 1, 2, 0:
        with traffic._ticket() as ticket:
            for _ in range(runs):
                ticket.punch()
    with pytest.raises(at.PeerLost), traffic._ticket() as ticket:
        ticket.punch()
        raise at.PeerLost("gone", maybe_ran=False)
    traffic.audit()
    assert traffic.report.problems == [
        "ticket 1 ran 2 times, not [1]",
        "ticket 2 ran 0 times, not [1]",
        "ticket 3 ran 1 times, not [0]",
    ]
