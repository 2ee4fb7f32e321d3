"""`fastdp.profile`: where the steps of a training loop spend their time."""

import copy
import json
from collections import defaultdict
from typing import Any

import torch

from fastdp._engine.parameters import Slot
from fastdp._engine.phases import NORMS, PHASES, SUMS
from fastdp._engine.sample_grads.routes import SLOW
from fastdp.diagnostics.handles import core_of
from fastdp.diagnostics.profiler import profile_text
from fastdp.diagnostics.profiler.clocks import clock_for
from fastdp.diagnostics.profiler.timeline import OUTSIDE, Tally, Timeline
from fastdp.errors import FastDPError
from fastdp.nn.attachment import ModuleHook
from fastdp.privacy.arguments import count


class Profile:
    """What `fastdp.profile` returns. Print it for the tables."""

    def __init__(self, clipper: Any, warm_up: int) -> None:
        self._core, self._warm_up = core_of(clipper), count("warm_up", warm_up, least=0)
        self._timeline: Timeline | None = None
        self._final: dict[str, Any] | None = None

    def __enter__(self) -> "Profile":
        core = self._core
        core.refresh()
        if core.phases.recorder is not None:
            raise FastDPError("This clipper is already being profiled.")
        devices = [slot.parameter.device for slot in core.slots] or [torch.device("cpu")]
        self._device = next((device for device in devices if device.type != "cpu"), devices[0])
        self._clock, self._largest_batch, self._final = clock_for(self._device), 0, None
        self._hook = core.model.register_forward_pre_hook(
            ModuleHook(self._before_forward), prepend=True
        )
        self._timeline = Timeline(self._clock, self._warm_up, self._after_backward)
        core.phases.recorder = self._timeline
        return self

    def __exit__(self, *error: object) -> None:
        assert self._timeline is not None
        self._core.phases.recorder = None
        self._hook.remove()
        self._timeline.close()
        self._final, self._timeline = self.to_dict(), None

    def _before_forward(self, *call: Any) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() and self._timeline:
            self._timeline.begin_forward()

    def _after_backward(self) -> None:
        if (measured := self._core.measured) is not None:
            self._largest_batch = max(self._largest_batch, len(measured.norms))

    def to_dict(self) -> dict[str, Any]:
        """Returns plain data. Times are mean seconds a step, and the slowest layer is first."""
        if self._final is not None:
            return copy.deepcopy(self._final)
        if self._timeline is None:
            raise FastDPError("The profile has not run. Use `with fastdp.profile(clipper) as p:`.")
        tally = self._timeline.tally
        seconds: defaultdict[str, float] = defaultdict(float)
        for (phase, _), some in tally.seconds.items():
            seconds[phase] += some / tally.steps
        return {
            "device": str(self._device),
            "steps": tally.steps,
            "warm_up_steps": tally.ended - tally.steps,
            "largest_batch": self._largest_batch,
            "step_seconds": sum(seconds.values()),
            "phases": {phase: seconds[phase] for phase in (*PHASES, OUTSIDE) if phase in seconds},
            "forward_includes_rest": self._timeline.missed_forward,
            "layers": self._layers(self._timeline, tally) if tally.steps else [],
            "peak_bytes": self._clock.peak_bytes(),
            "peak_scope": self._clock.memory_scope,
        }

    def _layers(self, timeline: Timeline, tally: Tally) -> list[dict[str, Any]]:
        seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
        backends: defaultdict[str, set[str]] = defaultdict(set)
        plans: defaultdict[str, dict[Slot, tuple[str, int, str]]] = defaultdict(dict)
        for (phase, slots), some in tally.seconds.items():
            # Small parameters share a kernel call, whose time goes by their sizes.
            elements = sum(slot.parameter.numel() for slot in slots)
            for slot in slots:
                seconds[slot.layer, phase] += some * slot.parameter.numel() / elements / tally.steps
                backends[slot.layer] |= timeline.backends[phase, slots]
                if slot.planned:
                    plans[slot.layer][slot] = slot.planned
        layers: list[dict[str, Any]] = []
        for layer, plan in plans.items():
            routes = {slot.name: route for slot, (route, _, _) in plan.items()}
            largest = max(plan, key=lambda slot: slot.parameter.numel())
            row = {
                "layer": layer,
                "route": SLOW if SLOW in routes.values() else routes[largest.name],
                "routes": dict(sorted(routes.items())),
                "backends": sorted(backends[layer]),
                "bytes_held": self._largest_batch * sum(held for _, held, _ in plan.values()),
                "norms_seconds": seconds[layer, NORMS],
                "sum_seconds": seconds[layer, SUMS],
            }
            layers.append(row)
        return sorted(layers, key=lambda row: -row["norms_seconds"] - row["sum_seconds"])

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def table(self, layers: int | None = 12) -> str:
        """Returns the tables as text, with a row for each of the slowest `layers`, or for all."""
        limit = None if layers is None else count("layers", layers, least=0)
        return profile_text.describe(self.to_dict(), limit)

    def __repr__(self) -> str:
        return self.table() if self._timeline or self._final else "A profile that has not run."


def profile(clipper: Any, *, warm_up: int = 2) -> Profile:
    """Times the training loop inside `with fastdp.profile(clipper) as p:`, by phase and by layer.

    Args:
        clipper: A `Clipper`, or what holds one: a `DPOptimizer`, a `NormMonitor`, or the model
            that `make_private` returned.
        warm_up: How many first steps to leave out. They choose kernels, and may probe the model.

    Raises:
        FastDPError: On entering, if the clipper is already being profiled.

    Example:
        >>> model = nn.Linear(4, 1)
        >>> clipper = fastdp.Clipper(model, max_grad_norm=1.0)
        >>> with fastdp.profile(clipper) as profile:
        ...     for _ in range(5):
        ...         clipper.backward(model(torch.randn(8, 4)))
        >>> profile.to_dict()["steps"]  # `print(profile)` gives the tables.
        3
    """
    return Profile(clipper, warm_up)
