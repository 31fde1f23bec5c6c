"""A picture of a report: peak memory against step time."""

import os
from pathlib import Path

from luciola.bench._errors import BenchError, require_extra
from luciola.bench._report import Report
from luciola.bench._resident import UNAVAILABLE, can_measure_peak

_FORMATS = (".png", ".svg", ".pdf")
_STYLES = {
    "eager": ("#555555", "o"),
    "luciola": ("#e69f00", "D"),
    "checkpoint": ("#0072b2", "s"),
    "compile": ("#009e73", "^"),
}


def check_plot(path: Path, turns: int) -> None:
    """Raise now whatever would stop `draw_plot` after a long measurement."""
    require_extra("plot", "matplotlib", "A plot")
    if not turns:
        raise BenchError("a plot needs times, so it needs at least 1 turn")
    if not can_measure_peak():
        raise BenchError(f"{UNAVAILABLE}, so there is nothing to plot")
    if path.suffix.lower() not in _FORMATS:
        raise BenchError(f"a plot's name must end in one of {', '.join(_FORMATS)}; got {path}")
    if not path.parent.is_dir():
        raise BenchError(f"cannot write {path}: there is no folder {path.parent}")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BenchError(f"cannot write {path}: it is a folder, or read-only")


def draw_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    points = [
        (result, result.step_s * 1000, result.peak_mib)
        for result in report.results
        if result.step_s is not None and result.peak_mib is not None
    ]
    figure = Figure(figsize=(7, 5), dpi=150, layout="constrained")
    axes = figure.subplots()
    _, eager_ms, eager_mib = points[0]
    axes.fill_between([0, eager_ms], 0, eager_mib, color="#f2f2f2", zorder=0)
    axes.text(0.02 * eager_ms, 0.97 * eager_mib, "Smaller and faster than eager", color="#777777", va="top")
    for result, milliseconds, mebibytes in points:
        color, marker = _STYLES[result.variant.partition(":")[0]]
        label = result.variant
        if result is not report.results[0] and result.less_memory:
            label += f" ({result.less_memory:.2f}x less memory, {result.speedup:.2f}x the speed)"
        marker = "P" if "saved_bits" in result.variant else marker
        face = "white" if ":" in result.variant else color
        axes.plot(milliseconds, mebibytes, marker, color=color, markerfacecolor=face, markersize=9, label=label)
    axes.set_xlim(0, 1.15 * max(milliseconds for _, milliseconds, _ in points))
    axes.set_ylim(0, 1.15 * max(1.0, *(mebibytes for _, _, mebibytes in points)))
    axes.set_xlabel("Step time (ms)")
    axes.set_ylabel("Peak memory above weights\nand gradients (MiB)")
    conditions = f"batch {report.batch}; threads: {report.threads}; PyTorch {report.torch}"
    # Dollar signs in a file's name would otherwise be read as mathematics.
    figure.suptitle(report.model, parse_math=False)
    axes.set_title(conditions, fontsize="small", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", frameon=False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from error
