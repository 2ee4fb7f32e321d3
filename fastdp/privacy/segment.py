"""Steps that go through the groups of a sampling period in turn, with one series of noise."""

import os
import secrets
import uuid

from fastdp.privacy.scheme import Scheme
from fastdp.privacy.stages import Stage, total_steps


class Segment:
    """It is accounted as a whole. Its secret gives all its noise, so it is never saved.

    Attributes:
        steps: How many have been accounted. Each has its place in the series, even if it failed.
        draws_before: How often the optimizer had drawn noise when the segment began.
    """

    def __init__(
        self, scheme: Scheme, noise_multiplier: float, group: int, draws_before: int
    ) -> None:
        self.scheme = scheme._replace(segment=uuid.uuid4().hex)
        self.noise_multiplier, self.draws_before = noise_multiplier, draws_before
        self.steps, self._first_group = 0, group
        self._secret, self._process = secrets.token_hex(32), os.getpid()

    @property
    def next_group(self) -> int:
        return (self._first_group + self.steps) % (self.scheme.sampling_period or 1)

    def goes_on(self, group: int, accounted: list[Stage]) -> bool:
        """Whether a step on `group` can be its next."""
        return (
            # The bound needs each group's steps a whole period apart.
            group == self.next_group
            # Two forks would draw the same noise.
            and os.getpid() == self._process
            # An accountant whose history was rewritten has closed the segment.
            and total_steps(one for one in accounted if one.scheme == self.scheme) >= self.steps
        )

    def secret(self, seed: int | None, share: int) -> str:
        """For one share of this process's sums."""
        return f"{self._secret if seed is None else (seed, self.draws_before)} {share}"
