import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import aiotensor

APPS = Path(__file__).parent / "apps"
# With -P the current folder is not on the path, as with an installed `aiotensor` script.
COMMAND = [sys.executable, "-P", "-m", "aiotensor"]


def environment(**more):
    roots = [str(Path(aiotensor.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, roots)), **more}


@contextmanager
def served(*arguments, **variables):
    with subprocess.Popen(
        [*COMMAND, "serve", *map(str, arguments)],
        cwd=APPS,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            process.address = process.stdout.readline().split()[-1]
            yield process
        finally:
            process.kill()
