"""One training step, for each library: zero_grad, forward, backward, clip, noise, update."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from language_models import OnIds
from shared_state import SharedState
from torch import Tensor, nn

import fastdp
from fastdp.losses import fused_cross_entropy, token_cross_entropy


class Setup(NamedTuple):
    model: nn.Module
    inputs: Tensor
    labels: Tensor
    mixed_precision: bool
    max_grad_norm: float
    noise_multiplier: float
    shared: SharedState | None = None

    def optimizer(self) -> torch.optim.Optimizer:
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        if not self.mixed_precision:
            return torch.optim.SGD(trainable, lr=1e-3)
        optimizer = torch.optim.AdamW(trainable, lr=1e-4, fused=True)
        if self.shared is not None:
            self.shared.lend_moments(optimizer)
        return optimizer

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


def mean_loss(logits: Tensor, labels: Tensor) -> Tensor:
    if labels.dim() == 1:
        return F.cross_entropy(logits, labels)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _mean_loss_backward(logits: Tensor, labels: Tensor) -> None:
    mean_loss(logits, labels).backward()


def non_private(setup: Setup) -> Step:
    return _step(setup, setup.model, setup.optimizer(), _mean_loss_backward)


def with_fastdp(setup: Setup) -> Step:
    clipper = fastdp.Clipper(setup.model, setup.max_grad_norm)
    optimizer = fastdp.DPOptimizer(setup.optimizer(), clipper, **setup.privacy())

    def backward(logits: Tensor, labels: Tensor) -> None:
        if labels.dim() == 1:
            clipper.backward(F.cross_entropy(logits, labels, reduction="none"))
        else:
            clipper.backward(token_cross_entropy(logits, labels))

    return _step(setup, setup.model, optimizer, backward)


def with_fused_loss(setup: Setup) -> Step:
    model: Any = setup.model
    clipper = fastdp.Clipper(model, setup.max_grad_norm)
    optimizer = fastdp.DPOptimizer(setup.optimizer(), clipper, **setup.privacy())
    head = model.model.get_output_embeddings()

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(setup.inputs.device.type, torch.bfloat16, setup.mixed_precision):
            losses = fused_cross_entropy(model(setup.inputs, True), head.weight, setup.labels)
        clipper.backward(losses)
        optimizer.step()

    return step


def _residual_out_of_place(block: Any, x: Tensor) -> Tensor:
    stages = [i for i in (1, 2, 3) if hasattr(block, f"conv{i}")]
    y = x
    for i in stages:
        y = getattr(block, f"bn{i}")(getattr(block, f"conv{i}")(y))
        y = y if i == stages[-1] else F.relu(y)
    return F.relu(y + (x if block.downsample is None else block.downsample(x)))


def _as_linear(layer: Any) -> nn.Linear:
    linear = nn.Linear(layer.weight.shape[0], layer.weight.shape[1], device=layer.weight.device)
    linear.weight, linear.bias = nn.Parameter(layer.weight.detach().T.contiguous()), layer.bias
    return linear


def _for_opacus(model: nn.Module) -> nn.Module:
    """Its hooks need a batch axis everywhere and nothing in place, and are fastest on nn.Linear."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child).__name__ == "Conv1D":
                setattr(module, name, _as_linear(child))
        if isinstance(module, OnIds):
            module.explicit_positions = True
        if isinstance(module, nn.ReLU):
            module.inplace = False
        if hasattr(module, "downsample"):
            vars(module)["forward"] = types.MethodType(_residual_out_of_place, module)
    return model


def opacus_hooks(setup: Setup) -> Step:
    from opacus import GradSampleModule
    from opacus.optimizers import DPOptimizer

    model = GradSampleModule(_for_opacus(setup.model))
    optimizer = DPOptimizer(setup.optimizer(), max_grad_norm=setup.max_grad_norm, **setup.privacy())
    return _step(setup, model, optimizer, _mean_loss_backward)


def opacus_ghost(setup: Setup) -> Step:
    from opacus.grad_sample import GradSampleModuleFastGradientClipping
    from opacus.optimizers import DPOptimizerFastGradientClipping
    from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping

    bound = {"max_grad_norm": setup.max_grad_norm}
    model = GradSampleModuleFastGradientClipping(_for_opacus(setup.model), **bound)
    optimizer = DPOptimizerFastGradientClipping(setup.optimizer(), **bound, **setup.privacy())
    loss = DPLossFastGradientClipping(model, optimizer, nn.CrossEntropyLoss())

    def backward(logits: Tensor, labels: Tensor) -> None:
        shape = logits.shape if labels.dim() > 1 else None
        loss(logits.flatten(0, -2), labels.flatten(), shape=shape).backward()

    return _step(setup, model, optimizer, backward)


def with_vmap(setup: Setup) -> Step:
    parameters = {name: p for name, p in setup.model.named_parameters() if p.requires_grad}
    optimizer = setup.optimizer()

    def loss(values: dict[str, Tensor], x: Tensor, label: Tensor) -> Tensor:
        logits = setup._replace(inputs=x[None]).logits(
            lambda sample: torch.func.functional_call(setup.model, values, sample)
        )
        return mean_loss(logits, label[None])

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


BASELINE, FASTDP, FUSED = "non-private", "fastdp", "fastdp-fused"
METHODS: dict[str, Callable[[Setup], Step]] = {
    BASELINE: non_private,
    "opacus-hooks": opacus_hooks,
    "opacus-ghost": opacus_ghost,
    "vmap": with_vmap,
    FASTDP: with_fastdp,
    FUSED: with_fused_loss,
}
