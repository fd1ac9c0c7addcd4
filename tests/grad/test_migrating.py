import re

import pytest
from torch.distributed import autograd, rpc

from tests.dist.ranks import ROOT


@pytest.mark.skipif(not rpc.is_available(), reason="this torch has no RPC")
def test_the_manual_has_each_public_name_of_torchs_rpc():
    rows = re.findall(r"^\| (.*?) \|", (ROOT / "docs" / "migrating.md").read_text(), re.M)
    methods = [name for name in dir(rpc.RRef) if not name.startswith("_")]
    assert {*rpc.__all__, *getattr(autograd, "__all__", ()), *methods} <= set(
        re.findall(r"\w+", " ".join(rows))
    )
