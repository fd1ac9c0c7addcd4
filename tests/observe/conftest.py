import pytest

from aiotensor import cli
from tests.observe.support import served


@pytest.fixture(scope="package")
def shop():
    """A served pool of one worker. The worker records spans; the process in front of it doesn't."""
    with served("shop:service", "--workers", "1", "--init", "load_traced") as process:
        yield process


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command in this process, and gives its status, output and errors."""
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            cli.main([str(argument) for argument in arguments])
        return ended.value.code or 0, *capsys.readouterr()

    return run
