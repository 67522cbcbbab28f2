"""The page's charts, as SVG documents."""

import io
from collections.abc import Callable, Iterable, Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tact_jax.method.funnel import FUNNEL_STAGES, compute_funnel
from tact_jax.report.bootstrap import Estimate
from tact_jax.report.results import Comparison
from tact_jax.report.training import Run
from tact_jax.runs.schema import BatchMetrics

_STYLE = {
    "text.parse_math": False,  # A `$` in a name is literal.
    "svg.fonttype": "none",
    "svg.hashsalt": "tact",  # The default makes element ids random.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
}
_PASS_COLOUR = "#dcf2e1"
_SPECIALIST_COLOURS = ("#4a3b6b", "#b7a9d6", "#7f6fa8")  # Distinct from every agent's colour.
_TRAINING_CURVES: dict[str, Callable[[BatchMetrics], float | None]] = {
    "Loss": lambda batch: batch["loss"],
    "Tokens per turn of the agent": lambda batch: batch["action_tokens"],
    "Share of nodes admitted": lambda batch: batch["admitted"] / batch["nodes"] if batch["nodes"] else None,
    "Gradient norm": lambda batch: batch["grad_norm"],
    "Entropy per token": lambda batch: batch.get("entropy"),
    "KL per token to the teacher": lambda batch: batch.get("teacher_kl"),
    "Share of actions that repeat": lambda batch: batch.get("repeat_rate"),
    "Share of actions that leave": lambda batch: batch.get("leave_rate"),
}


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def plot_difference(estimate: Estimate, threshold: float, colour: str, is_lower_better: bool = False) -> bytes | None:
    """Plots an interval against `threshold`, and shades the side that passes. Returns None if there is no interval."""
    if estimate.value is None or estimate.low is None or estimate.high is None:
        return None
    figure = Figure((4.4, 0.95))
    axes = figure.subplots()
    points = (estimate.value, estimate.low, estimate.high, threshold, 0)
    padding = 0.15 * (max(points) - min(points)) or 1
    left = min(points) - padding
    right = max(points) + padding
    axes.axvspan(threshold, left if is_lower_better else right, color=_PASS_COLOUR, linewidth=0)
    axes.axvline(0, color="#9ca3af", linewidth=1)
    axes.axvline(threshold, color="#1d2330", linewidth=1, linestyle="--")
    axes.plot(
        [estimate.low, estimate.high], [0, 0], "|-", color=colour, linewidth=2.5, markersize=12, markeredgewidth=2
    )
    axes.plot(estimate.value, 0, "o", color=colour, markersize=9)
    axes.set(xlim=(left, right), ylim=(-1, 1), yticks=[], xlabel="Agent minus baseline")
    axes.spines["left"].set_visible(False)
    return _render_svg(figure)


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def plot_frontier(comparison: Comparison, colours: Mapping[str, str]) -> bytes | None:
    """Plots the primary metric against tokens, with the Pareto frontier. Returns None if no agent has both."""
    figure = Figure((4.6, 3.2))
    axes = figure.subplots()
    points = []
    for row in comparison.rows:
        tokens = row.means["tokens"]
        score = row.means[comparison.primary_metric]
        if tokens.value is None or score.value is None:
            continue
        axes.errorbar(
            tokens.value,
            score.value,
            xerr=_get_error_bars(tokens),
            yerr=_get_error_bars(score),
            fmt="o",
            color=colours[row.name],
            elinewidth=0.7,
            label=_make_label(row.name),
        )
        points.append((tokens.value, score.value))
    if not points:
        return None
    axes.plot(*zip(*_find_pareto_frontier(points), strict=True), "--", color="grey", linewidth=1, zorder=0)
    axes.set(xlabel="Tokens of the agent per dialogue", ylabel=comparison.formats[comparison.primary_metric].heading)
    figure.legend(loc="outside right upper", frameon=False)
    return _render_svg(figure)


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def plot_training_curves(runs: Sequence[Run], colours: Mapping[str, str]) -> bytes:
    """Plots each of `_TRAINING_CURVES` by batch, with a line for each run."""
    figure = Figure((11, 4.6))
    subplots = figure.subplots(2, len(_TRAINING_CURVES) // 2).ravel()
    for axes, (title, get_value) in zip(subplots, _TRAINING_CURVES.items(), strict=True):
        for run in runs:
            values = {batch["batch"]: value for batch in run.metrics if (value := get_value(batch)) is not None}
            axes.plot(list(values), list(values.values()), ".-", color=colours[run.name], label=_make_label(run.name))
        axes.set(title=title, xlabel="Batch")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    figure.legend(*subplots[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return _render_svg(figure)


@matplotlib.rc_context(_STYLE)  # type: ignore[arg-type]
def plot_funnel(run: Run) -> bytes | None:
    """Plots each specialist's proposals at each stage of selection. Returns None if the run has no proposals."""
    if not (funnel := compute_funnel(run.nodes)):
        return None
    figure = Figure((5.4, 2.2))
    axes = figure.subplots()
    bar_height = 0.8 / len(funnel)
    for index, (specialist, counts) in enumerate(funnel.items()):
        positions = np.arange(len(FUNNEL_STAGES)) + bar_height * (index + 0.5) - 0.4
        bars = axes.barh(
            positions,
            [counts[stage] for stage in FUNNEL_STAGES],
            bar_height,
            color=_SPECIALIST_COLOURS[index % len(_SPECIALIST_COLOURS)],
            label=_make_label(specialist),
        )
        axes.bar_label(bars, padding=2)
    axes.set_yticks(range(len(FUNNEL_STAGES)), FUNNEL_STAGES)
    axes.invert_yaxis()
    axes.legend(frameon=False, loc="lower right")
    return _render_svg(figure)


def _find_pareto_frontier(points: Iterable[tuple[float, float]]) -> list[tuple[float, float]]:
    """Returns the (tokens, score) points that no other point beats on both, by increasing tokens."""
    frontier: list[tuple[float, float]] = []
    for tokens, score in sorted(points, key=lambda point: (point[0], -point[1])):
        if not frontier or score > frontier[-1][1]:
            frontier.append((tokens, score))
    return frontier


def _get_error_bars(estimate: Estimate) -> list[list[float]] | None:
    if estimate.value is None or estimate.low is None or estimate.high is None:
        return None
    return [[max(estimate.value - estimate.low, 0)], [max(estimate.high - estimate.value, 0)]]


def _make_label(name: str) -> str:
    return f" {name}"  # Matplotlib omits a label that starts with an underscore.


def _render_svg(figure: Figure) -> bytes:
    output = io.BytesIO()
    figure.savefig(output, format="svg", metadata={"Date": None})
    return output.getvalue()
