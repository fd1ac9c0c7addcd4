"""The table, the JSON and the plot."""

import json
import os
import platform
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.rpc.contenders import OURS
from benchmarks.rpc.rows import SIZES, Job, Row

Results = dict[Job, dict[str, list[dict[str, Any]]]]
"""For each job and contender, the figures or the error of each repetition."""

_METHOD = """\
Each call is an echo between two processes, awaited on uvloop (torch.multiprocessing blocks), with
replies checked. A figure is the best of {repeat} run(s) of {seconds} s; a time is a run's median
unless it says otherwise, and a stall is the median of each transfer's longest. aiotensor has
default settings. A tuned peer keeps its heap warm, and tuned torch RPC does not spin. Peers use
their one kind of handler in both the `def` and the `async def` row. grpc's echo is not timed above
64 MiB."""


@dataclass
class Standing:
    row: Row
    figures: dict[str, float]
    """Each contender's best."""

    @property
    def best_peer(self) -> str | None:
        peers = [n for n in self.figures if n != OURS and n.startswith(self.row.against)]
        return _better(self.row)(peers, key=self.figures.get, default=None)  # type: ignore[no-any-return]

    @property
    def ratio(self) -> float | None:
        if OURS not in self.figures or self.best_peer is None or self.row.ceiling is not None:
            return None
        ours, theirs = self.figures[OURS], self.figures[self.best_peer]
        return ours / theirs if self.row.unit == "/s" else theirs / ours

    @property
    def met(self) -> bool | None:
        if self.row.ceiling is not None and OURS in self.figures:
            return self.figures[OURS] <= self.row.ceiling
        if self.row.ratio is not None and self.ratio is not None:
            return self.ratio >= self.row.ratio
        return None


def _better(row: Row) -> Any:
    return max if row.unit == "/s" else min


def standing(row: Row, results: Results) -> Standing:
    figures = {}
    for name, runs in results.get(row.job, {}).items():
        good = [run[row.figure] for run in runs if "error" not in run]
        # A peer's good run still counts against us, but ours must never fail.
        if good and (name != OURS or len(good) == len(runs)):
            figures[name] = _better(row)(good)
    return Standing(row, figures)


def show(value: float | None, unit: str) -> str:
    if value is None:
        return "-"
    if unit == "s":
        scale, name = (1e6, "µs") if value < 1e-3 else (1e3, "ms")
        digits = (value * scale < 10) + (value * scale < 100)
        return f"{value * scale:,.{digits}f} {name}"
    return {"/s": f"{value:,.0f}/s", "%": f"{value:.2%}", "x": f"{value:.2f}x", "": f"{value:.2f}"}[
        unit
    ]


def _table(header: list[str], lines: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines))


def _summary(entry: Standing) -> list[str]:
    row, peer = entry.row, entry.best_peer
    target = f"{row.ratio}x" if row.ratio else ""
    if row.ceiling is not None:
        target = f"at most {show(row.ceiling, row.unit)}"
    return [
        row.title,
        show(entry.figures.get(OURS), row.unit),
        f"{show(entry.figures[peer], row.unit)} ({peer})" if peer else "-",
        show(entry.ratio, "x"),
        target,
        {True: "yes", False: "**no**", None: "-" if target else ""}[entry.met],
    ]


def _machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    wanted = ("torch", "uvloop", "grpcio", "pyzmq")
    return {
        "CPU": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "Python": platform.python_version(),
        **{name: found.version for name in wanted for found in metadata.distributions(name=name)},
    }


def write(out: Path, rows: list[Row], results: Results, settings: dict[str, Any]) -> str:
    """Write rpc.md and rpc.json, and return the former."""
    entries = [standing(row, results) for row in rows]
    names = list(dict.fromkeys(name for by_name in results.values() for name in by_name))
    machine = _machine()
    failures = {
        f"- {name}, {row.name}: {run['error']}": None
        for row in rows
        for name, runs in results.get(row.job, {}).items()
        for run in runs
        if "error" in run
    }
    everyone = [
        [entry.row.title, *(show(entry.figures.get(name), entry.row.unit) for name in names)]
        for entry in entries
    ]
    sections = [
        _table(["", OURS, "Best peer", "Ratio", "Target", "Met"], list(map(_summary, entries))),
        _METHOD.format(**settings),
        ", ".join(f"{name}: {value}" for name, value in machine.items()) + ".",
        _table(["", *names], everyone),
        *(["Failures:", "\n".join(failures)] if failures else []),
    ]
    text = "\n\n".join(sections) + "\n"
    (out / "rpc.md").write_text(text)
    data = {
        entry.row.name: {
            "title": entry.row.title,
            "unit": entry.row.unit,
            "best": entry.figures,
            "best_peer": entry.best_peer,
            "ratio": entry.ratio,
            "met": entry.met,
            "runs": results.get(entry.row.job, {}),
        }
        for entry in entries
    }
    document = {"machine": machine, "settings": settings, "rows": data}
    (out / "rpc.json").write_text(json.dumps(document, indent=1))
    return text


def plot(out: Path, rows: list[Row], results: Results) -> None:
    """Write rpc.png: our lead in each row, and the time of an echo by size."""
    from matplotlib.figure import Figure

    entries = [standing(row, results) for row in rows]
    sizes = {f"size-{size}" for size in SIZES}
    sweep = [entry for entry in entries if entry.row.name in sizes]
    leads = [entry for entry in entries if entry.ratio and entry not in sweep][::-1]
    panels = [pair for pair in ((_plot_leads, leads), (_plot_sweep, sweep)) if pair[1]]
    if panels:
        size = 7.5 * len(panels), max(4, 1 + 0.27 * len(leads))
        figure = Figure(figsize=size, layout="constrained")
        for index, (draw, data) in enumerate(panels, 1):
            draw(figure.add_subplot(1, len(panels), index), data)
        figure.savefig(out / "rpc.png", dpi=120)


def _plot_leads(axes: Any, entries: list[Standing]) -> None:
    titles = [f"{e.row.title.replace('`', '')}: {e.ratio:.1f}x" for e in entries]
    axes.barh(titles, [entry.ratio for entry in entries])
    targets = {place: entry.row.ratio for place, entry in enumerate(entries) if entry.row.ratio}
    marks = {"linestyle": "", "marker": "|", "markersize": 14, "color": "black"}
    axes.plot(list(targets.values()), list(targets), label="target", **marks)
    axes.axvline(1, color="gray", linewidth=0.8)
    axes.set(xlabel="Times as fast as the best peer")
    axes.legend(loc="upper right")


def _plot_sweep(axes: Any, entries: list[Standing]) -> None:
    for name in dict.fromkeys(name for entry in entries for name in entry.figures):
        points = [(e.row.job.payload.size, e.figures[name]) for e in entries if name in e.figures]
        width = 2.5 if name == OURS else 1
        axes.loglog(*zip(*points, strict=True), marker=".", linewidth=width, label=name)
    axes.set(xlabel="Bytes", ylabel="Seconds for an echo, median")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
