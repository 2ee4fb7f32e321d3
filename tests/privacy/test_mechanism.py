import pytest
import torch

from fastdp.privacy.mechanism import add_gaussian_noise_


@pytest.mark.parametrize("draws", [1, 4])
def test_the_mean_and_the_deviation_are_the_papers(draws):
    sums = [torch.full((100_000,), 10.0), torch.full((100_000,), -10.0)]
    add_gaussian_noise_(
        sums, sensitivity=3.0, noise_multiplier=2.0, divisor=5.0, seed=None, step=0, draws=draws
    )
    noisy = torch.stack(sums)
    assert noisy.mean(1).tolist() == pytest.approx([2.0, -2.0], abs=0.03)
    assert noisy.std(1).tolist() == pytest.approx([1.2, 1.2], abs=0.02)
    assert noisy.corrcoef()[0, 1].abs() < 0.02
