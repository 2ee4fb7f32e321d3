"""Torch's layers, with their calls turned into sites."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdp._engine.interception.origins import mark_data
from fastdp._engine.interception.scope import innermost_scope, set_copies
from fastdp._engine.sites import rules
from fastdp._engine.sites.contract import sites_are_made
from fastdp._engine.sites.layer import run_site
from fastdp._torch_compat import modules
from fastdp._torch_compat.runtime import mode_count, without_torch_function
from fastdp.kernels.numerics import wide

if TYPE_CHECKING:
    from fastdp.nn.attachment import LayerPort

_LINEAR = rules.LinearRule()


class DPLayer(nn.Module):
    """Runs a torch layer as a site while a clipper is attached.

    It comes before the torch layer in the bases, and adds no parameter, buffer or constructor.
    """

    # Set while a clipper is attached.
    _port: "LayerPort | None" = None

    def _rule(self, x: Tensor) -> rules.Rule:
        raise NotImplementedError

    def _sample_axes(self) -> int:
        """The number of axes of an input that has no batch axis."""
        raise NotImplementedError

    def _prepared(self, x: Tensor) -> Tensor:
        return x

    def _call(self, input: Tensor) -> tuple[rules.Rule, Tensor, bool]:
        """The site's rule and its input, and whether that has been given a batch axis."""
        unbatched = input.dim() == self._sample_axes()
        x = self._prepared(input[None] if unbatched else input)
        return self._rule(x), x, unbatched

    def forward(self, input: Tensor) -> Tensor:
        port = self._port
        if port is None:
            return super().forward(input)
        parameters = modules.own_parameters(self)
        weight: Any = parameters.get("weight")
        bias: Any = parameters["bias"] if "bias" in parameters else self._other_bias()
        own = type(weight) is nn.Parameter and (bias is None or type(bias) is nn.Parameter)
        is_frozen = own and not (weight.requires_grad or (bias is not None and bias.requires_grad))
        if is_frozen or not sites_are_made():
            return super().forward(input)
        if torch.compiler.is_compiling():
            return self._run_traced(port, input, weight, bias) if own else super().forward(input)
        interceptor = port.interceptor
        if not (mode_count() and interceptor.is_active):
            if own:
                return self._run_site(port, input, weight, bias, True)
            # A derived weight, which interception turns into a site.
            with interceptor:
                return super().forward(mark_data(input))
        if not own:
            return super().forward(input)
        with without_torch_function():
            on_data = interceptor.takes_data(self, input)
            output = self._run_site(port, input, weight, bias, on_data)
            return interceptor.sites.marked(output, on_data)

    def _other_bias(self) -> bool | None:
        """True if it has a bias that is not among its parameters, as a parametrised one is not."""
        return None if getattr(self, "bias", None) is None else True

    def _run_traced(self, port: "LayerPort", x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        from fastdp._engine.compile.site import run_compiled_site

        rule, x, unbatched = self._call(x)
        output = run_compiled_site(port, rule, x, weight, bias)
        return output[0] if unbatched else output

    def _run_site(
        self, port: "LayerPort", input: Tensor, weight: Tensor, bias: Tensor | None, on_data: bool
    ) -> Tensor:
        rule, x, unbatched = self._call(input)
        output = run_site(port.channel, rule, x, weight, bias, on_data)
        return output[0] if unbatched else output


class Linear(DPLayer, nn.Linear):
    """`torch.nn.Linear` on `[B, ..., d]`."""

    def _call(self, input: Tensor) -> tuple[rules.Rule, Tensor, bool]:
        return (_LINEAR, input[None], True) if input.dim() == 1 else (_LINEAR, input, False)


class _Conv(DPLayer, modules.Conv):
    def _sample_axes(self) -> int:
        return len(self.kernel_size) + 1

    def _padding(self) -> tuple[int, ...] | None:
        """The padding, if the kernels can apply it themselves: zeros, the same at both ends."""
        if self.padding_mode != "zeros":
            return None
        if not isinstance(self.padding, str):
            return self._per_axis(self.padding)
        ends = modules.pad_widths(self)
        return tuple(ends[::-2]) if ends[0::2] == ends[1::2] else None

    def _per_axis(self, setting: Any) -> tuple[int, ...]:
        """Like torch, lets one number stand for all axes."""
        values = (setting,) if isinstance(setting, int) else tuple(setting)
        return values * len(self.kernel_size) if len(values) == 1 else values

    def _prepared(self, x: Tensor) -> Tensor:
        if self._padding() is not None:
            return x
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return F.pad(x, modules.pad_widths(self), mode)

    def _rule(self, x: Tensor) -> rules.Rule:
        stride, dilation = self._per_axis(self.stride), self._per_axis(self.dilation)
        return rules.ConvRule(stride, self._padding() or self._per_axis(0), dilation, self.groups)


class Conv1d(_Conv, nn.Conv1d):
    """`torch.nn.Conv1d` on `[B,C,L]`."""


class Conv2d(_Conv, nn.Conv2d):
    """`torch.nn.Conv2d` on `[B,C,H,W]`."""


class Conv3d(_Conv, nn.Conv3d):
    """`torch.nn.Conv3d` on `[B,C,D,H,W]`."""


class Embedding(DPLayer, nn.Embedding):
    """`torch.nn.Embedding` on ids `[B, ...]`. Its gradient is dense, as noise makes it anyway."""

    def _sample_axes(self) -> int:
        return 0

    def _run_traced(self, port: "LayerPort", x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        run = super()._run_traced
        output = run(port, x, weight, None)
        # It may be a position table, which would be broadcast over the batch.
        if innermost_scope() is not None and (x.dim() == 1 or x.shape[:1] == (1,)):
            set_copies(output, lambda n: run(port, x.expand(n, *x.shape), weight, None))
        return output

    def _rule(self, x: Tensor) -> rules.Rule:
        if self.padding_idx is None:
            return rules.EmbeddingRule(-1)
        return rules.EmbeddingRule(self.padding_idx % self.weight.shape[0])


class LayerNorm(DPLayer, nn.LayerNorm):
    """`torch.nn.LayerNorm` on `[B, ..., *normalized_shape]`."""

    def _sample_axes(self) -> int:
        return len(self.normalized_shape)

    def _rule(self, x: Tensor) -> rules.Rule:
        return rules.RowNormRule(self.eps, True, len(self.normalized_shape))


class RMSNorm(DPLayer, nn.RMSNorm):
    """`torch.nn.RMSNorm` on `[B, ..., *normalized_shape]`."""

    def forward(self, x: Tensor) -> Tensor:  # Torch names this layer's argument differently.
        return super().forward(x)

    def _sample_axes(self) -> int:
        return len(self.normalized_shape)

    def _rule(self, x: Tensor) -> rules.Rule:
        eps = torch.finfo(wide(x.dtype)).eps if self.eps is None else self.eps
        return rules.RowNormRule(eps, False, len(self.normalized_shape))


class GroupNorm(DPLayer, nn.GroupNorm):
    """`torch.nn.GroupNorm` on `[B,C, ...]`."""

    def _sample_axes(self) -> int:
        return 0

    def _rule(self, x: Tensor) -> rules.Rule:
        return rules.GroupNormRule(self.eps, self.num_groups)


class _InstanceNorm(DPLayer, modules.InstanceNorm):
    def forward(self, input: Tensor) -> Tensor:
        # With running statistics in eval mode it is another function, which is intercepted.
        if self.track_running_stats:
            return modules.InstanceNorm.forward(self, input)
        return super().forward(input)

    def _sample_axes(self) -> int:
        return modules.unbatched_axes(self)

    def _prepared(self, x: Tensor) -> Tensor:
        modules.check_input_axes(self, x)
        return x

    def _rule(self, x: Tensor) -> rules.Rule:
        return rules.GroupNormRule(self.eps, None)


class InstanceNorm1d(_InstanceNorm, nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` on `[B,C,L]`, without running statistics."""


class InstanceNorm2d(_InstanceNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` on `[B,C,H,W]`, without running statistics."""


class InstanceNorm3d(_InstanceNorm, nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` on `[B,C,D,H,W]`, without running statistics."""
