import re

import pytest

from tests.examples.support import run
from tests.examples.test_scripts import HERE


@pytest.mark.parametrize("device", [HERE])
def test_two_stages_train_as_one_process_does(device):
    output = run("train_stages.py")
    first, last = map(float, re.search(rf"loss (\S+) -> (\S+) .* on {device}", output).groups())
    assert last < first / 2 and "match those of one process" in output
