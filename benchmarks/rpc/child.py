"""A callee or a caller. It says when it is ready, waits for a line, and ends with its input."""

import importlib
import json
import os
import sys
import threading
import traceback
from pathlib import Path
from typing import Any

from benchmarks.rpc.contenders import CONTENDERS, Setup
from benchmarks.rpc.rows import ROWS


def main(orders: dict[str, Any]) -> None:
    # Whatever a library prints goes to the log, not among the results.
    results = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    link, one_core, _ = ROWS[orders["rows"][0]].job.processes
    if one_core:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    # Imported only now, so that their threads start on the chosen core.
    import torch
    import uvloop

    from benchmarks.rpc import measures

    contender = CONTENDERS[orders["contender"]]
    adapter = importlib.import_module(f"benchmarks.rpc.contenders.{contender.module}")
    setup = Setup(Path(orders["folder"]), link, contender.tuned, os.environ["BENCHMARK_SECRET"])
    if link == "cuda":
        torch.zeros(1, device="cuda")
    print("{}", file=results)
    if not os.read(0, 1):
        return
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(0)), daemon=True).start()

    async def measure() -> None:
        async with adapter.connect(setup) as client:
            for name in orders["rows"]:
                job = ROWS[name].job
                try:
                    figures = await getattr(measures, job.measure)(client, job, orders["seconds"])
                except Exception as error:
                    traceback.print_exc()
                    figures = {"error": repr(error)[:300]}
                print(json.dumps(figures), file=results)

    if orders["role"] == "callee":
        adapter.serve(setup)
    else:
        getattr(adapter, "run", uvloop.run)(measure())


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
