"""`aiotensor inspect`: show what a server exposes, and its metrics.

It serves as a health check, so it succeeds only if the server can take calls. The answer is another
process's word: its shape is checked, and its text is escaped, before anything is printed.
"""

import asyncio
import json
from collections.abc import Iterator
from typing import Any

import msgspec
from rich.filesize import decimal
from rich.text import Text

import aiotensor as at
from aiotensor._commands.terminal import show
from aiotensor._commands.tls import Setting
from aiotensor._telemetry.metrics import METRICS

Metrics = dict[str, int | float | dict[int, int]]


class _Exposed(msgspec.Struct):
    kind: str
    signature: str
    doc: str
    methods: dict[str, "_Exposed"]


class _Report(msgspec.Struct):
    address: str
    ping: float
    exposed: dict[str, _Exposed]
    stats: Metrics
    workers: list[Metrics | None]


def run(address: str, ssl: Setting, timeout: float, as_json: bool) -> None:
    try:
        report = msgspec.convert(at.run(_ask(address, ssl, timeout)), _Report)
    except msgspec.ValidationError as error:
        raise ValueError(f"{address} gave a description that makes no sense: {error}") from None
    if as_json:
        print(json.dumps(msgspec.to_builtins(report), indent=2))
        return
    print(f"{report.address} answered in {report.ping * 1e3:.2f} ms\n")
    show(["Kind", "Exposed", "About"], list(_signatures(report.exposed, "")))
    print()
    processes = [report.stats, *report.workers]
    headers = ["Metric", "Server", *(f"Worker {index}" for index in range(len(report.workers)))]
    rows: list[list[str | Text]] = [
        [name, *(_format(name, each.get(name)) if each else "?" for each in processes)]
        for name in report.stats
    ]
    show(headers, rows, justify="right")


async def _ask(address: str, ssl: Setting, timeout: float) -> dict[str, Any]:
    try:
        async with asyncio.timeout(timeout), at.connect(address, ssl=ssl, timeout=None) as peer:
            ping = await peer.ping()
            # A served pool has a worker describe the service, so this fails if none can.
            return {**await peer.describe(), "address": address, "ping": ping}
    except TimeoutError:
        raise TimeoutError(f"{address} did not answer in {timeout:g} s") from None


def _signatures(exposed: dict[str, _Exposed], owner: str) -> Iterator[list[str | Text]]:
    for name, each in exposed.items():
        yield [each.kind, f"{owner}{name}{each.signature}", each.doc.partition("\n")[0]]
        yield from _signatures(each.methods, f"{owner}{name}.")


def _format(name: str, value: float | dict[int, int] | None) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{count} of {size}" for size, count in value.items()) or "none"
    if value is None:
        return "?"
    unit = METRICS[name].unit if name in METRICS else ""
    if unit == "s":
        return f"{value * 1e3:,.1f} ms"
    return decimal(int(value)) if unit == "By" else f"{value:,}"
