"""Lists what a `Clipper` would refuse on sight, and repairs what can be repaired."""

import math
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from fastdp._torch_compat.modules import (
    BatchNorm,
    InstanceNorm,
    check_input_axes,
    copy_hooks,
    own_children,
)
from fastdp.errors import FastDPError
from fastdp.nn.convert import check_model, stock_class
from fastdp.nn.copies import copy_model
from fastdp.nn.frozen_norm import FrozenBatchNorm
from fastdp.nn.inspection import forward_check, inspect_model

_INSTANCE_NORMS = {
    nn.BatchNorm1d: nn.InstanceNorm1d,
    nn.BatchNorm2d: nn.InstanceNorm2d,
    nn.BatchNorm3d: nn.InstanceNorm3d,
}


class UnsupportedModuleError(FastDPError, ValueError):
    """A module that the validator refuses. The name and the second base are Opacus's."""


class ShouldReplaceModuleError(UnsupportedModuleError):
    """A module that needs another in its place."""


class IllegalModuleConfigurationError(UnsupportedModuleError):
    """A module that needs other settings."""


class ModuleValidator:
    """Finds and replaces the modules that mix samples or store data, with Opacus's interface.

    It looks at each module's class and settings. It cannot see mixing inside a `forward`:
    the clipper's backward and `fastdp.verify` look for that.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
        >>> fastdp.ModuleValidator.is_valid(model)
        False
        >>> type(fastdp.ModuleValidator.fix(model)[1]).__name__
        'GroupNorm'
    """

    # What users have registered for their own classes.
    VALIDATORS: ClassVar[dict[type, Callable[[nn.Module], list[Any]]]] = {}
    FIXERS: ClassVar[dict[type, Callable[..., nn.Module]]] = {}

    @classmethod
    def validate(cls, module: nn.Module, *, strict: bool = False) -> list[FastDPError]:
        """Returns a `FastDPError` for each module that is refused. `strict` raises them as one."""
        check_model(module)
        errors = [error for name, part in module.named_modules() if (error := _refusal(name, part))]
        for part in module.modules():
            if (registered := cls.VALIDATORS.get(stock_class(part))) is not None:
                errors += registered(part)
        if not errors:
            try:
                inspect_model(module)
            except FastDPError as error:
                errors.append(UnsupportedModuleError(*error.args))
        if strict and errors:
            raise UnsupportedModuleError("\n".join(map(str, errors)))
        return errors

    @classmethod
    def is_valid(cls, module: nn.Module) -> bool:
        """Whether `validate` finds nothing."""
        return not cls.validate(module)

    @classmethod
    def fix(
        cls,
        module: nn.Module,
        *,
        replace_bn_with_in: bool = False,
        num_groups: int | None = None,
        freeze_statistics: bool = False,
        **fixer_options: Any,
    ) -> nn.Module:
        """Returns a repaired copy, so make the optimizer afterwards.

        BatchNorm becomes GroupNorm with the same weight and bias, unless it is frozen and in eval
        mode. InstanceNorm loses its running statistics, and an embedding its `max_norm` and
        `scale_grad_by_freq`. It warns if a BatchNorm had learned statistics, which that loses.

        Args:
            module: The model.
            replace_bn_with_in: Replaces BatchNorm with InstanceNorm instead.
            num_groups: By default gcd(32, channels), and 1 for `BatchNorm1d`.
            freeze_statistics: Has each BatchNorm keep its running statistics instead, also in
                training, so that a pretrained model computes what it did. They must be public.
            **fixer_options: For the fixers that were registered, which also get the first two.

        Raises:
            FastDPError: If a subclass of BatchNorm computes what a replacement would lose.
        """
        check_model(module)
        if freeze_statistics and (replace_bn_with_in or num_groups is not None):
            raise ValueError("freeze_statistics excludes replace_bn_with_in and num_groups")
        if num_groups is not None:
            if replace_bn_with_in:
                raise ValueError("replace_bn_with_in and num_groups exclude each other")
            if not isinstance(num_groups, int) or num_groups < 1:
                raise ValueError(f"num_groups must be a positive integer, not {num_groups!r}")
        if fixer_options and not any(stock_class(part) in cls.FIXERS for part in module.modules()):
            raise TypeError(f"fix got {', '.join(fixer_options)}, which no registered fixer takes")
        given = {"replace_bn_with_in": replace_bn_with_in, "num_groups": num_groups}
        fixer_options |= {name: value for name, value in given.items() if value}
        module = copy_model(module)
        new: dict[Any, nn.Module] = {}
        for name, part in module.named_modules():
            if (fixer := cls.FIXERS.get(stock_class(part))) is not None:
                device = next((one.device for one in part.parameters()), None)
                new[part] = fixer(part, **fixer_options).to(device)
            elif isinstance(part, BatchNorm) and not _is_frozen(name, part):
                new[part] = _replacement(
                    name, part, replace_bn_with_in, num_groups, freeze_statistics
                )
            elif isinstance(part, InstanceNorm):
                part.track_running_stats = False
                part.running_mean = part.running_var = part.num_batches_tracked = None
            elif isinstance(part, nn.Embedding | nn.EmbeddingBag):
                _fix_embedding(part)
        replaced = (
            old for old in new if isinstance(old, BatchNorm) and type(old) not in cls.FIXERS
        )
        if not freeze_statistics and any(map(_has_learned, replaced)):
            warnings.warn(
                "ModuleValidator.fix has dropped the statistics that this model's BatchNorm layers "
                "had learned, so a pretrained model no longer computes its features. To keep "
                "them, pass freeze_statistics=True.",
                stacklevel=2,
            )
        for parent in list(module.modules()):
            for key, child in own_children(parent).items():
                if child in new:
                    own_children(parent)[key] = new[child]
        return new.get(module, module)

    @classmethod
    def fix_and_validate(cls, module: nn.Module, **kwargs: Any) -> nn.Module:
        """Returns `fix(module)`, or raises a `FastDPError` for whatever is still refused."""
        fixed = cls.fix(module, **kwargs)
        cls.validate(fixed, strict=True)
        return fixed


def _refusal(name: str, module: nn.Module) -> FastDPError | None:
    try:
        if check := forward_check(name, module):
            check(module, ())
    except FastDPError as error:
        is_norm = isinstance(module, BatchNorm)
        return (ShouldReplaceModuleError if is_norm else IllegalModuleConfigurationError)(
            *error.args
        )
    return None


def _is_frozen(name: str, norm: BatchNorm) -> bool:
    """Whether it is frozen as well as in eval mode, in which any pretrained model is loaded."""
    trainable = any(parameter.requires_grad for parameter in norm.parameters())
    return norm.affine and not trainable and not _refusal(name, norm)


def _has_learned(norm: BatchNorm) -> bool:
    mean, variance = norm.running_mean, norm.running_var
    if mean is None or variance is None or mean.is_meta:
        return False
    return bool(mean.any() or (variance != 1).any())


def _fix_embedding(table: nn.Embedding | nn.EmbeddingBag) -> None:
    if table.max_norm is not None:
        # Done for all rows at once, it keeps the outputs and tells nothing about the data.
        with torch.no_grad():
            table.weight.renorm_(table.norm_type, 0, table.max_norm)
    table.max_norm, table.scale_grad_by_freq = None, False


def _replacement(
    name: str, old: BatchNorm, instance_norm: bool, groups: int | None, frozen: bool
) -> nn.Module:
    subject = f"{f'Module {name!r}' if name else 'The model'} ({type(old).__name__})"
    if isinstance(old, nn.modules.lazy.LazyModuleMixin):
        raise FastDPError(f"{subject} has no size yet. Run the model once on public data first.")
    stock_forwards = (BatchNorm.forward, nn.SyncBatchNorm.forward)
    plain = not own_children(old) and getattr(old.forward, "__func__", None) in stock_forwards
    if not (plain or _is_norm_then_children(old)):
        raise FastDPError(
            f"{subject} computes more than BatchNorm followed by its submodules, and a replacement "
            "would lose that. Build the model with another norm layer, or freeze this one and keep "
            "it in eval mode."
        )

    channels = old.num_features
    new: nn.Module
    if frozen:
        if old.running_mean is None:
            raise FastDPError(f"{subject} has no running statistics to freeze. Use GroupNorm.")
        new = FrozenBatchNorm(old)
    elif instance_norm:
        kinds = [kind for base, kind in _INSTANCE_NORMS.items() if isinstance(old, base)]
        if not kinds:
            raise FastDPError(f"{subject} has no InstanceNorm of its kind. Use GroupNorm.")
        new = kinds[0](channels, old.eps, affine=old.affine)
    else:
        # On [B, C], a group of one or two channels would normalise its input away.
        groups = groups or (1 if isinstance(old, nn.BatchNorm1d) else math.gcd(32, channels))
        if channels % groups:
            raise ValueError(f"{subject} has {channels} channels: not {groups} equal groups")
        new = nn.GroupNorm(groups, channels, old.eps, old.affine)
    new.weight, new.bias, new.training = old.weight, old.bias, old.training
    if children := [(key, child) for key, child in own_children(old).items() if child is not None]:
        new = nn.Sequential(OrderedDict([("norm", new), *children]))
        new.training = old.training
    copy_hooks(old, new)
    return new


def _is_norm_then_children(norm: BatchNorm) -> bool:
    """Whether a subclass computes BatchNorm and then its submodules, going by random input."""
    trial = copy_model(norm).to_empty(device="cpu").float()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        for tensor in (*trial.parameters(), *trial.buffers()):
            tensor.copy_(1 + torch.rand(tensor.shape, device="cpu"))
        ranks = [rank for rank in range(2, 6) if _takes_rank(trial, rank)]
        # In training, SyncBatchNorm would wait for the other processes.
        modes = (False,) if isinstance(norm, nn.SyncBatchNorm) else (False, True)
        try:
            return bool(ranks) and all(_agrees(trial.train(mode), ranks[-1]) for mode in modes)
        except (RuntimeError, TypeError, ValueError):
            return False


def _takes_rank(norm: BatchNorm, rank: int) -> bool:
    try:
        check_input_axes(norm, torch.empty((2,) * rank, device="cpu"))
    except (ValueError, NotImplementedError):
        return False
    return True


def _agrees(norm: BatchNorm, rank: int) -> bool:
    x = 8 * torch.randn(4, norm.num_features, *(7,) * (rank - 2), dtype=torch.float32, device="cpu")
    with torch.random.fork_rng(devices=[]):
        found = norm.forward(x.clone())
    expected = BatchNorm.forward(norm, x)
    for child in own_children(norm).values():
        expected = expected if child is None else child(expected)
    return torch.allclose(found, expected, rtol=1e-4, atol=1e-4)
