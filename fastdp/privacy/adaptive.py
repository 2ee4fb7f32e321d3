"""A bound that follows a private quantile of the norms (Andrew et al., NeurIPS 2021)."""

import dataclasses
import math

from fastdp.errors import FastDPError
from fastdp.ops.checks import positive


@dataclasses.dataclass(frozen=True)
class AdaptiveBound:
    """After each step, C is multiplied by exp(−learning_rate·(unclipped fraction − quantile)).

    The fraction comes from a noisy count. The gradients get more noise in return, so that the
    two together cost what the optimizer's `noise_multiplier` says.

    Args:
        quantile: The fraction of samples to leave unclipped.
        learning_rate: How fast C moves.
        count_noise: The standard deviation of the count's noise. It must exceed half the noise
            multiplier. By default it is a twentieth of the expected batch size, or the noise
            multiplier if that is more.
        smallest: The least that C may become.
        largest: The most that C may become.

    Raises:
        ValueError: If a setting is out of its range.

    Example:
        >>> model = nn.Linear(4, 1)
        >>> clipper = fastdp.Clipper(model, max_grad_norm=1e-3, clipping="adaptive")
        >>> inner = torch.optim.SGD(model.parameters())
        >>> adaptive = fastdp.AdaptiveBound(quantile=0.9)
        >>> optimizer = fastdp.DPOptimizer(inner, clipper, 1.0, 256, adaptive=adaptive)
        >>> clipper.backward(model(torch.randn(256, 4)))
        >>> optimizer.step()
        >>> clipper.max_grad_norm > 1e-3  # Every sample was clipped, so the bound has grown.
        True
    """

    quantile: float = 0.5
    learning_rate: float = 0.2
    count_noise: float | None = None
    smallest: float = 1e-6
    largest: float = 1e6

    def __post_init__(self) -> None:
        if positive("quantile", self.quantile, or_zero=True) > 1:
            raise ValueError(f"quantile must lie between 0 and 1, not {self.quantile}")
        positive("learning_rate", self.learning_rate)
        if self.count_noise is not None:
            positive("count_noise", self.count_noise)
        if positive("smallest", self.smallest) >= positive("largest", self.largest):
            raise ValueError("smallest must be less than largest")

    def split(self, noise_multiplier: float, expected_batch_size: float) -> tuple[float, float]:
        """Divides the budget of one step. Returns σ for the gradients, and the count's noise."""
        count_noise = self.count_noise or max(expected_batch_size / 20, noise_multiplier)
        if noise_multiplier >= 2 * count_noise:
            raise FastDPError(
                f"A count_noise of {count_noise:g} alone costs more than a noise multiplier of "
                f"{noise_multiplier:g} allows. Make it more than half of that."
            )
        # One sample moves the centred count by ½: σ⁻² = σ_gradients⁻² + (2·count_noise)⁻².
        spare = 1 - (noise_multiplier / (2 * count_noise)) ** 2
        return noise_multiplier / math.sqrt(spare), count_noise

    def next_bound(self, bound: float, unclipped_fraction: float) -> float:
        """The bound for the next step, given the noisy fraction of unclipped samples."""
        exponent = -self.learning_rate * (unclipped_fraction - self.quantile)
        return min(max(bound * math.exp(min(exponent, 700)), self.smallest), self.largest)
