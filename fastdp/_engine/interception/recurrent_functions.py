"""Torch's fused recurrent functions, unrolled into linear sites."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdp._engine.graph import is_site_node
from fastdp._engine.interception.site_factory import Sites
from fastdp._engine.sites import autocast

State = tuple[Tensor, ...]
# From the projected input, the projected hidden state and the state, to the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    enter, forget, update, leave = (from_input + from_hidden).chunk(4, -1)
    memory = forget.sigmoid() * state[1] + enter.sigmoid() * update.tanh()
    return leave.sigmoid() * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    x, h = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    update = (x[2] + reset * h[2]).tanh()
    return (update + keep * (state[0] - update),)


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, _: ((from_input + from_hidden).tanh(),),
    "rnn_relu": lambda from_input, from_hidden, _: ((from_input + from_hidden).relu(),),
}


def _linear(sites: Sites, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    output = sites.linear(sites.marked(x, True), weight, bias)
    if is_site_node(output.grad_fn):
        # A packed batch is sorted by length, which must not be taken for mixing.
        output.grad_fn.sorted = True  # type: ignore[union-attr]
    return output


def _initial(sites: Sites, hx: Tensor | Sequence[Tensor]) -> State:
    states = [hx] if isinstance(hx, Tensor) else hx
    return tuple(
        sites.expand(h, h.shape, True) if sites.is_weight(h) else h.view_as(h) for h in states
    )


def _run_cell(
    cell: Cell,
    sites: Sites,
    input: Tensor,
    hx: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    state = _initial(sites, hx)
    state = cell(_linear(sites, input, w_ih, b_ih), _linear(sites, state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


@autocast.shared()
def _run_direction(
    cell: Cell, sites: Sites, steps: Sequence[Tensor], initial: State, weights: Sequence[Any]
) -> tuple[list[Tensor], State]:
    """Runs one direction of one layer over time. Returns its outputs and its last state.

    In a packed batch a step has fewer rows than the state, whose other rows stay as they are.
    """
    w_hh, b_hh, w_hr = weights
    state, outputs = initial, []
    for from_input in steps:
        rows = len(from_input)
        partial = rows < len(state[0])
        active = tuple(part[:rows] for part in state) if partial else state
        hidden, *memory = cell(from_input, _linear(sites, active[0], w_hh, b_hh), active)
        new = (hidden if w_hr is None else _linear(sites, hidden, w_hr), *memory)
        outputs.append(new[0])
        pairs = zip(new, state, strict=True)
        state = tuple(torch.cat([part, old[rows:]]) for part, old in pairs) if partial else new
    return outputs, state


def _run_layers(cell: Cell, sites: Sites, x: Tensor, *args: Any) -> Any:
    packed = isinstance(args[1], list | tuple | Tensor) and not isinstance(args[2], bool)
    sizes = args[0].tolist() if packed else None
    hx, weights, has_biases, layers, dropout, train, bidirectional, *batch_first = args[packed:]
    time_axis = int(any(batch_first))
    initial, directions = _initial(sites, hx), 1 + bidirectional
    each = len(weights) // (layers * directions)
    finals: list[State] = []
    for layer in range(layers):
        x = F.dropout(x, dropout, train) if layer and dropout else x
        sides = []
        for order in (1, -1)[:directions]:
            w_ih, w_hh, *rest = weights[len(finals) * each : (len(finals) + 1) * each]
            b_ih, b_hh = rest[:2] if has_biases else (None, None)
            w_hr = rest[-1] if each % 2 else None
            from_input = _linear(sites, x, w_ih, b_ih)
            steps = from_input.split(sizes) if sizes else from_input.unbind(time_axis)
            state = tuple(part[len(finals)] for part in initial)
            outputs, state = _run_direction(cell, sites, steps[::order], state, (w_hh, b_hh, w_hr))
            outputs = outputs[::order]
            sides.append(torch.cat(outputs) if sizes else torch.stack(outputs, time_axis))
            finals.append(state)
        x = torch.cat(sides, -1) if bidirectional else sides[0]
    return x, *(torch.stack(parts) for parts in zip(*finals, strict=True))


# By the name of torch's built-in function. They are for calls on sample data.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_run_layers, cell) for name, cell in _CELLS.items()},
    **{f"{name}_cell": functools.partial(_run_cell, cell) for name, cell in _CELLS.items()},
}
