"""A profile as text."""

from typing import Any

from fastdp._text import counted, paragraph, shown, size, table

_BAR = 40


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f}"


def _phases(profile: dict[str, Any]) -> str:
    step, rows = profile["step_seconds"], [("phase", "ms", "share", "")]
    for phase, seconds in profile["phases"].items():
        share = seconds / step if step else 0.0
        rows.append((phase, _ms(seconds), f"{share:.1%}", f"{'#' * round(share * _BAR):<{_BAR}}"))
    return table([*rows, ("step", _ms(step), "100.0%", "")])


def _figures(layers: list[dict[str, Any]]) -> tuple[str, str, str]:
    keys = ("bytes_held", "norms_seconds", "sum_seconds")
    held, norms, sums = (sum(layer[key] for layer in layers) for key in keys)
    return size(held), _ms(norms), _ms(sums)


def _layers(layers: list[dict[str, Any]], limit: int | None) -> str:
    rows = [("layer", "route", "backend", "held", "norms ms", "sum ms")]
    for layer in layers[:limit]:
        backends = "+".join(layer["backends"]) or "-"
        rows.append((shown(layer["layer"]), layer["route"], backends, *_figures([layer])))
    if others := layers[len(rows) - 1 :]:
        rows.append((f"({len(others):,} more)", "", "", *_figures(others)))
    return table([*rows, ("all layers", "", "", *_figures(layers))], "<<<>")


def describe(profile: dict[str, Any], limit: int | None) -> str:
    warm_up = counted(profile["warm_up_steps"], "warm-up step")
    if not profile["steps"]:
        return paragraph(f"No step was measured after {warm_up}. Run more steps, or lower warm_up.")
    heading = (
        f"Mean of {counted(profile['steps'], 'step')} on {profile['device']} after {warm_up}; "
        f"batches of up to {profile['largest_batch']:,}."
    )
    parts = [paragraph(heading), _phases(profile), _layers(profile["layers"], limit)]
    if profile["forward_includes_rest"]:
        note = (
            "The start of forward was not seen, as with a compiled model, so forward includes "
            "what the loop does before it."
        )
        parts.append(paragraph(note))
    if profile["peak_bytes"] is not None:
        parts.append(f"Peak memory: {size(profile['peak_bytes'])} ({profile['peak_scope']}).")
    return "\n\n".join(parts)
