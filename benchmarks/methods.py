"""One training step, for each library: zero_grad, forward, backward, clip, noise, update."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdp


class Setup(NamedTuple):
    model: nn.Module
    inputs: Tensor
    labels: Tensor
    mixed_precision: bool
    max_grad_norm: float
    noise_multiplier: float

    def optimizer(self) -> torch.optim.Optimizer:
        if self.mixed_precision:
            return torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        return torch.optim.SGD(self.model.parameters(), lr=1e-3)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.inputs.device.type, torch.bfloat16)

    def logits(self, model: Callable[[Tensor], Tensor]) -> Tensor:
        if not self.mixed_precision:
            return model(self.inputs)
        with self.autocast():
            return model(self.inputs).float()

    def privacy(self) -> dict[str, Any]:
        return {"noise_multiplier": self.noise_multiplier, "expected_batch_size": len(self.inputs)}


Step = Callable[[], None]


def _step(setup: Setup, model: nn.Module, optimizer: Any, backward: Callable[..., Any]) -> Step:
    def step() -> None:
        optimizer.zero_grad()
        backward(setup.logits(model), setup.labels)
        optimizer.step()

    return step


def _mean_loss_backward(logits: Tensor, labels: Tensor) -> None:
    F.cross_entropy(logits, labels).backward()


def non_private(setup: Setup) -> Step:
    return _step(setup, setup.model, setup.optimizer(), _mean_loss_backward)


def with_fastdp(setup: Setup) -> Step:
    clipper = fastdp.Clipper(setup.model, setup.max_grad_norm)
    optimizer = fastdp.DPOptimizer(setup.optimizer(), clipper, **setup.privacy())

    def backward(logits: Tensor, labels: Tensor) -> None:
        clipper.backward(F.cross_entropy(logits, labels, reduction="none"))

    return _step(setup, setup.model, optimizer, backward)


def _residual_out_of_place(block: Any, x: Tensor) -> Tensor:
    stages = [i for i in (1, 2, 3) if hasattr(block, f"conv{i}")]
    y = x
    for i in stages:
        y = getattr(block, f"bn{i}")(getattr(block, f"conv{i}")(y))
        y = y if i == stages[-1] else F.relu(y)
    return F.relu(y + (x if block.downsample is None else block.downsample(x)))


def _without_in_place(model: nn.Module) -> nn.Module:
    """Opacus's backward hooks cannot run under in-place operations."""
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.inplace = False
        if hasattr(module, "downsample"):
            vars(module)["forward"] = types.MethodType(_residual_out_of_place, module)
    return model


def opacus_hooks(setup: Setup) -> Step:
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    model = GradSampleModule(_without_in_place(setup.model))
    optimizer = DPOptimizer(setup.optimizer(), max_grad_norm=setup.max_grad_norm, **setup.privacy())
    return _step(setup, model, optimizer, _mean_loss_backward)


def opacus_ghost(setup: Setup) -> Step:
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    bound = {"max_grad_norm": setup.max_grad_norm}
    model = GradSampleModuleFastGradientClipping(_without_in_place(setup.model), **bound)
    optimizer = DPOptimizerFastGradientClipping(setup.optimizer(), **bound, **setup.privacy())
    loss = DPLossFastGradientClipping(model, optimizer, nn.CrossEntropyLoss())
    return _step(setup, model, optimizer, lambda logits, labels: loss(logits, labels).backward())


def with_vmap(setup: Setup) -> Step:
    parameters, optimizer = dict(setup.model.named_parameters()), setup.optimizer()

    def loss(values: dict[str, Tensor], x: Tensor, label: Tensor) -> Tensor:
        logits = setup._replace(inputs=x[None]).logits(
            lambda sample: torch.func.functional_call(setup.model, values, sample)
        )
        return F.cross_entropy(logits, label[None])

    sample_grads = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))
    std = setup.noise_multiplier * setup.max_grad_norm

    def step() -> None:
        optimizer.zero_grad()
        values = {name: parameter.detach() for name, parameter in parameters.items()}
        grads = sample_grads(values, setup.inputs, setup.labels)
        norms = torch.stack([grad.flatten(1).norm(dim=1) for grad in grads.values()]).norm(dim=0)
        factors = (setup.max_grad_norm / norms).clamp(max=1)
        for name, parameter in parameters.items():
            total = torch.tensordot(factors, grads[name], 1)
            parameter.grad = total.add_(torch.randn_like(total), alpha=std).div_(len(factors))
        optimizer.step()

    return step


BASELINE, FASTDP = "non-private", "fastdp"
METHODS: dict[str, Callable[[Setup], Step]] = {
    BASELINE: non_private,
    "opacus-hooks": opacus_hooks,
    "opacus-ghost": opacus_ghost,
    "vmap": with_vmap,
    FASTDP: with_fastdp,
}
