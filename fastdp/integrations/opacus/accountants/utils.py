"""Noise calibration with Opacus's signature."""

from fastdp.ops.checks import positive
from fastdp.privacy.accountant import Accountant
from fastdp.privacy.arguments import probability


def get_noise_multiplier(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    epochs: float | None = None,
    steps: int | None = None,
    accountant: str = "rdp",
    epsilon_tolerance: float = 0.01,
) -> float:
    if epochs is not None and steps is None:
        rate = probability("sample_rate", sample_rate, or_one=True)
        steps = max(1, round(positive("epochs", epochs) / rate))
    elif steps is None or epochs is not None:
        raise ValueError("Give either epochs or steps")
    return Accountant(accountant).calibrate(
        target_epsilon=target_epsilon,
        target_delta=target_delta,
        sample_rate=sample_rate,
        steps=steps,
        epsilon_tolerance=epsilon_tolerance,
    )
