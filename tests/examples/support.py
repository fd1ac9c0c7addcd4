"""The examples, run as their README says."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATIENCE = 600
"""A first run downloads the model."""


def command(script, *arguments):
    return [sys.executable, str(ROOT / "examples" / script), *map(str, arguments)]


def environment():
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    return {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(paths)}


def run(script, *arguments):
    done = subprocess.run(
        command(script, *arguments),
        env=environment(),
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def refusal(response):
    """The status and message of an error, which must have OpenAI's shape."""
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return response.status_code, error["message"]


class Server:
    """Starts at once, and is waited for on first use, so that a test can load its own model."""

    def __init__(self, folder, script, *arguments):
        for module in "fastapi", "uvicorn", "transformers":
            pytest.importorskip(module)
        self._httpx = pytest.importorskip("httpx")
        self._log = folder / f"{script}.log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command(script, "--port", 0, *arguments), env=environment(), stdout=log, stderr=log
            )
        self._http = None

    @property
    def log(self):
        return self._log.read_text()

    @property
    def url(self):
        def listening():
            found = re.search(r"running on (http://127\.0\.0\.1:\d+)", self.log)
            assert found or self.process.poll() is None, self.log
            return found

        return until(listening, PATIENCE)[1]

    @property
    def http(self):
        self._http = self._http or self._httpx.Client(
            base_url=self.url, timeout=60, trust_env=False
        )
        return self._http

    def openai(self):
        openai = pytest.importorskip("openai")
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def pool(self, index=0):
        return self.http.get("/health").json()["pools"][index]

    @contextmanager
    def paused(self, pool=0):
        """Stop a pool's workers, so that requests stay in flight."""
        pids = self.pool(pool)["pids"]
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            yield pids
        finally:
            for pid in filter(exists, pids):
                os.kill(pid, signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._http is not None:
            self._http.close()
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            print(self.log)


def exists(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
