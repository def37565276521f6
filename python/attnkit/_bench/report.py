"""A run's results as JSON, as Markdown tables that also read well in a terminal, and as a roofline picture."""

import importlib.metadata
import json
import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from .runner import Result

_CEILINGS = {"read": "{} GB/s read", "copy": "{} GB/s copied", "float": "{} GFLOP/s", "int8": "{} int8 GOP/s"}


def versions() -> dict[str, str]:
    """Ours, and those of the peers that were loaded."""
    installed = next(iter(importlib.metadata.distributions(name="attnkit")), None)
    loaded = {name: module for name in ("torch", "flash_mla", "onnxruntime") if (module := sys.modules.get(name))}
    peers = {name: str(getattr(module, "__version__", "of unknown version")) for name, module in loaded.items()}
    return {"attnkit": installed.version if installed else "from source", **peers}


@dataclass
class Report:
    device: str
    name: str
    threads: int
    """0 on a GPU."""
    date: str
    versions: dict[str, str]
    results: list[Result]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Report":
        fields = json.loads(path.read_text())
        return cls(**{**fields, "results": [Result(**result) for result in fields["results"]]})

    def title(self) -> str:
        return f"{self.name}, {self.threads} thread{'s' * (self.threads > 1)}" if self.threads else self.name

    def timed(self) -> dict[str, list[Result]]:
        """The results that have a time, by kernel set."""
        groups: dict[str, list[Result]] = {}
        for result in self.results:
            if result.seconds:
                groups.setdefault(result.kernel_set, []).append(result)
        return groups


def table(header: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[str] = ()) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    right = [name in numeric for name in header]
    rule = ["-" * (width - 1) + (":" if flush else "-") for width, flush in zip(widths, right, strict=True)]
    lines = (
        [
            cell.rjust(width) if flush else cell.ljust(width)
            for cell, width, flush in zip(row, widths, right, strict=True)
        ]
        for row in (header, rule, *rows)
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _figure(value: float) -> str:
    """Three significant digits or more, and no exponent."""
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.{2 if value >= 1 else 3}f}"


def _ceilings(results: Sequence[Result]) -> dict[str, float]:
    measured = {name: [r.ceilings[name] for r in results if name in r.ceilings] for name in _CEILINGS}
    return {name: statistics.median(rates) for name, rates in measured.items() if rates}


def _rivals(result: Result) -> dict[str, float]:
    """Each library's best time, then those of our own baselines."""
    best: dict[str, float] = {}
    for name, seconds in result.peers.items():
        library = name.partition("/")[0]
        best[library] = min(seconds, best.get(library, seconds))
    return best | result.baselines


def _timing_table(results: Sequence[Result], unit: str, per_second: float) -> str:
    rows = []
    for result in results:
        seconds = result.seconds or 0
        rates = [_figure(amount / seconds / 1e9) if amount else "" for amount in (result.bytes, result.operations)]
        against = ", ".join(f"{time / seconds:.2f}x {name}" for name, time in _rivals(result).items())
        share = f"{result.floor / seconds:.0%}"
        rows.append([result.case, _figure(seconds * per_second), f"{result.spread:.0%}", *rates, share, against])
        rows += [[f"- {stage}", _figure(time * per_second), *[""] * 5] for stage, time in result.stages.items()]
    header = ["Case", unit, "Spread", "GB/s", "GFLOP/s", "Share", "Speed against"]
    return table(header, rows, numeric=header[1:-1])


def markdown(report: Report) -> str:
    libraries = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    parts = [f"### {report.title()}", f"{report.date}, {libraries}."]
    for kernel_set, results in report.timed().items():
        ceilings = ", ".join(_CEILINGS[name].format(_figure(rate / 1e9)) for name, rate in _ceilings(results).items())
        unit = ("ms", 1e3) if report.device == "cpu" else ("us", 1e6)
        parts += [f"Kernel set `{kernel_set}`, under ceilings of {ceilings}.", _timing_table(results, *unit)]
    notes = [f"- FAILED: {r.case} on {r.kernel_set}: {r.failure}" for r in report.results if r.failure]
    notes += [f"- {r.case} has no {peer}: {why}" for r in report.results for peer, why in r.peer_failures.items()]
    if any(r.operations and not r.ceilings.keys() & {"float", "int8"} for r in report.results):
        notes.append("- Without cuBLAS there is no ceiling of arithmetic, so shares count only bytes.")
    if beaten := dict.fromkeys(r.case for r in report.results if r.seconds and r.floor > 1.1 * r.seconds):
        notes.append(f"- {', '.join(beaten)} beat the floor, so the ceiling drifted or is too low for them.")
    return "\n\n".join([*parts, "\n".join(dict.fromkeys(notes))]).rstrip()


def draw_roofline(report: Report, path: Path) -> None:
    """One roof for each kernel set. Cases without floating-point arithmetic have no place under it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 6.5), layout="constrained")
    axes = figure.subplots()
    axes.set(title=f"attnkit on {report.title()}", xscale="log", yscale="log")
    axes.set(xlabel="FLOP per byte that must move", ylabel="GFLOP/s")
    markers: dict[str, str] = {}
    for index, (kernel_set, timed) in enumerate(report.timed().items()):
        results = [r for r in timed if r.ceilings.keys() == {"read", "float"}]
        if not results:
            continue
        bandwidth, peak = (rate / 1e9 for rate in _ceilings(results).values())
        intensities = [result.operations / result.bytes for result in results]
        ridge = peak / bandwidth
        corners = [min(*intensities, ridge) / 2, ridge, max(*intensities, ridge) * 2]
        axes.plot(corners, [min(peak, x * bandwidth) for x in corners], color=f"C{index}", label=kernel_set)
        for x, result in zip(intensities, results, strict=True):
            # Numbers and a key, because cases of one shape fall on one spot.
            number = markers.setdefault(result.case, str(len(markers) + 1))
            y = result.operations / (result.seconds or 0) / 1e9
            axes.plot(x, y, "o", color=f"C{index}")
            axes.annotate(number, (x, y), xytext=(5, -3), textcoords="offset points", fontsize=8)
    key = "\n".join(f"{number:>2} {case}" for case, number in markers.items())
    axes.text(1.02, 1, key, transform=axes.transAxes, va="top", family="monospace", fontsize=8)
    axes.grid(which="both", alpha=0.2)
    if markers:
        axes.legend(loc="lower right", title="Kernel set")
    figure.savefig(path, dpi=120)
