"""Opacus's Poisson samplers, as fastdp's."""

import warnings
from typing import Any

from fastdp.privacy.sampling import PoissonSampler


class UniformWithReplacementSampler(PoissonSampler):
    """A batch sampler. Among several ranks, each draws from its own share of the records."""

    def __init__(
        self,
        *,
        num_samples: int,
        sample_rate: float,
        generator: Any = None,
        steps: int | None = None,
    ) -> None:
        if generator is not None:
            warnings.warn("generator has no effect: no seed reaches the sampling", stacklevel=2)
        super().__init__(num_samples, sample_rate, steps)


class DistributedUniformWithReplacementSampler(UniformWithReplacementSampler):
    """Unlike Opacus's, it yields empty batches too. Shuffling would change nothing."""

    def __init__(
        self, *, total_size: int, shuffle: bool = True, shuffle_seed: int = 0, **options: Any
    ) -> None:
        super().__init__(num_samples=total_size, **options)

    def set_epoch(self, epoch: int) -> None:
        """Does nothing: every draw is new."""
