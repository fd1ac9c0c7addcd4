import re

import pytest
import torch

from tests.examples.support import PATIENCE, ROOT, run

pytestmark = pytest.mark.timeout(PATIENCE)
HERE = pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize("device", [HERE])
def test_quickstart(device):
    assert re.fullmatch(rf"process \d+ on {device}\S*: \[\d, \d, \d\]\n", run("quickstart.py"))


@pytest.mark.hub
def test_embed():
    pytest.importorskip("transformers")
    assert re.search(r"64 embeddings on \S+ match a direct call", run("embed.py"))


@pytest.mark.gpu
def test_embed_on_a_gpu():
    pytest.importorskip("transformers")
    assert "64 embeddings on cuda:0 match a direct call" in run("embed.py", "--seeded")


@pytest.mark.gpu
def test_stages_on_a_gpu():
    pytest.importorskip("transformers")
    assert "two stages on cuda match the whole model" in run("stages.py", "--seeded")


def test_the_readme_names_every_example():
    readme = (ROOT / "examples" / "README.md").read_text()
    assert [path.name for path in (ROOT / "examples").glob("*.py") if path.name not in readme] == []
