"""Bar charts of ratios."""

from pathlib import Path

Ratios = dict[str, dict[str, float]]  # By case, then by method.


def draw(file: Path, panels: dict[str, Ratios], caption: str) -> None:
    """One panel for each quantity, on a logarithmic axis on which the baseline is 1."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter, ScalarFormatter

    cases = list(next(iter(panels.values())))
    methods = list(
        dict.fromkeys(m for ratios in panels.values() for c in ratios.values() for m in c)
    )
    height = 1.3 + 0.16 * len(cases) * (len(methods) + 0.6)
    figure = Figure(figsize=(3 + 3.4 * len(panels), height), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    step = 1 / (len(methods) + 0.6)
    for axes, (title, ratios) in zip(all_axes, panels.items(), strict=True):
        for i, method in enumerate(methods):
            found = [
                (row, ratios[case][method])
                for row, case in enumerate(cases)
                if method in ratios[case]
            ]
            places = [row + step * (i - (len(methods) - 1) / 2) for row, _ in found]
            values = [value for _, value in found]
            bars = axes.barh(
                places, [v - 1 for v in values], step, left=1, label=method, color=f"C{i}"
            )
            axes.bar_label(
                bars, [f"{v:.2f}" if v < 10 else f"{v:.0f}" for v in values], fontsize=7, padding=2
            )
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", title=title, yticks=range(len(cases)), yticklabels=cases)
        axes.use_sticky_edges = False
        axes.margins(x=0.12, y=0.01)
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    all_axes[0].invert_yaxis()
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.suptitle(caption, fontsize=8)
    figure.savefig(file, dpi=100)
