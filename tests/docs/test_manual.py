"""The manual's code runs, its links lead somewhere, and its reference is the public surface."""

import inspect
import operator
import re
import runpy
import subprocess
import sys

import pytest

import aiotensor as at
from tests.dist import ranks

PAGES = [ranks.ROOT / "README.md", *sorted((ranks.ROOT / "docs").glob("*.md"))]
BLOCKS = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M)
    )
]


def as_a_script(rank, size, path):
    runpy.run_path(path, run_name="__main__")


def as_a_suite(rank, size, path):
    assert pytest.main([path, "-p", "aiotensor.testing.plugin", "-p", "no:cacheprovider"]) == 0


@pytest.mark.parametrize("code", BLOCKS)
def test_each_block_runs_in_a_process_of_its_own(code, tmp_path):
    path = tmp_path / "test_block.py"
    path.write_text(code)
    if code.startswith("# torchrun"):
        ranks.torchrun("--nproc-per-node=2", path)
    else:
        run = as_a_suite if "def test_" in code else as_a_script
        assert ranks.results(ranks.launch(run, 1, str(path))) == [None]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"`.*?`", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name_and_signature():
    rows = re.findall(r"^\| (`.*?`) \|", (ranks.ROOT / "docs" / "api.md").read_text(), re.M)
    listed = dict(re.findall(r"`([\w.]+)(\(.*?\))?`", " ".join(rows)))
    public = {*at.__all__, *(f"dist.{name}" for name in at.dist.__all__)} - {"dist"}
    assert set(listed) == public
    for name, documented in listed.items():
        if documented:
            parameters = inspect.signature(operator.attrgetter(name)(at)).parameters.values()
            bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
            assert name + documented == name + str(inspect.Signature(bare))


def test_importing_the_package_imports_no_torch():
    check = "import sys, aiotensor, aiotensor.testing; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True, cwd=ranks.ROOT)
