"""A norm report as text and as a plot."""

from itertools import pairwise
from typing import Any

from fastdp._text import counted, paragraph, shortened, shown, table

_BAR, _LAYERS = 32, 6
_BLUE, _RED = "#4477aa", "#cc3311"
_PER_LAYER = (
    "The norms are over all layers. Each layer is clipped to its own part of the bound, so a "
    "sample below the bound may be clipped too."
)


def _bar(share: float) -> str:
    return f"{'#' * max(round(share * _BAR), share > 0):<{_BAR}}"


def _heading(report: dict[str, Any]) -> str:
    text = (
        f"Gradient norms of {counted(report['samples'], 'sample')} in "
        f"{counted(report['batches'], 'batch', 'batches')}; {report['non_finite']:,} not finite."
    )
    if report["bound"] is not None and report["quantiles"]:
        where = "in some layer at" if report["per_layer"] else "by"
        verb = "above" if report["automatic"] else f"clipped {where}"
        text += f"\n{report['clipped_fraction']:.1%} are {verb} the bound {report['bound']:.4g}."
    return "\n".join(map(paragraph, text.splitlines()))


def _quantiles(quantiles: dict[float, float]) -> str:
    names = [{0.0: "min", 1.0: "max"}.get(q, f"{q:.0%}") for q in quantiles]
    return table([names, [f"{norm:.3g}" for norm in quantiles.values()]], ">")


def _histogram(report: dict[str, Any]) -> str:
    edges, counts = report["histogram"]["edges"], report["histogram"]["counts"]
    bound, zeros = report["bound"], report["zeros"]
    most, rows = max([zeros, *counts]), [("norm from", "to", "samples", "", "")]
    if zeros:
        rows.append(("0", "0", f"{zeros:,}", _bar(zeros / most), ""))
    if bound is not None and bound <= edges[0]:
        rows.append(("", "", "", "", "<- bound"))
    for (low, high), count in zip(pairwise(edges), counts, strict=True):
        mark = "<- bound" if bound is not None and low < bound <= high else ""
        rows.append((f"{low:.3g}", f"{high:.3g}", f"{count:,}", _bar(count / most), mark))
    if bound is not None and bound > edges[-1]:
        rows.append(("", "", "", "", "<- bound"))
    return table(rows, ">")


def _largest_shares(report: dict[str, Any]) -> list[tuple[str, float]]:
    shares = [(shown(layer), share) for layer, share in report["layer_shares"].items()]
    if len(shares) <= _LAYERS + 1:
        return shares
    others = shares[_LAYERS:]
    return [*shares[:_LAYERS], (f"({len(others):,} more)", sum(share for _, share in others))]


def describe(report: dict[str, Any]) -> str:
    parts = [_heading(report)]
    if report["quantiles"]:
        parts.append(_quantiles(report["quantiles"]))
    if report["suggested_bounds"]:
        layers = [(layer, f"{share:.1%}") for layer, share in _largest_shares(report)]
        bounds = [(f"{f:.0%}", f"{b:.3g}") for f, b in report["suggested_bounds"].items()]
        parts += [
            _histogram(report),
            table([("layer", "share of the squared norm"), *layers]),
            table([("to clip", "max_grad_norm"), *bounds], ">"),
        ]
        if report["per_layer"]:
            parts.append(paragraph(_PER_LAYER))
    return "\n\n".join([*parts, paragraph(report["warning"])])


def _plot_norms(axes: Any, report: dict[str, Any]) -> None:
    from matplotlib.ticker import LogFormatter, MaxNLocator

    histogram, zeros = report["histogram"], report["zeros"]
    if histogram["counts"]:
        axes.stairs(histogram["counts"], histogram["edges"], fill=True, color=_BLUE)
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0.4)))
    if report["bound"] is not None:
        what = "above" if report["automatic"] else "clipped"
        label = f"bound {report['bound']:.4g}: {report['clipped_fraction']:.1%} {what}"
        axes.axvline(report["bound"], color=_RED, linestyle="--", label=label)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, borderaxespad=0)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    left_out = f" ({zeros:,} zeros are not shown)" if zeros else ""
    axes.set(xlabel=f"per-sample gradient norm{left_out}", ylabel="samples")


def _plot_layers(axes: Any, report: dict[str, Any]) -> None:
    shares = _largest_shares(report)
    places = range(len(shares))
    axes.barh(places, [100 * share for _, share in shares], color=_BLUE)
    # A name is text, even if it has dollar signs.
    names = [shortened(layer, 28) for layer, _ in shares]
    axes.set_yticks(places, names, parse_math=False, usetex=False)
    axes.invert_yaxis()
    axes.set_xlabel("share of ‖g‖², %")


def plot(report: dict[str, Any]) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("NormReport.plot() needs matplotlib: pip install matplotlib") from error
    # Without pyplot it needs no display, and is freed like any other object.
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    norms, layers = figure.subplots(1, 2, width_ratios=(5, 2))
    _plot_norms(norms, report)
    _plot_layers(layers, report)
    for axes in (norms, layers):
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Gradient norms of {counted(report['samples'], 'sample')} (not private)")
    return figure
