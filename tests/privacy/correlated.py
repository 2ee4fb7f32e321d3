"""Checks a series of noise against the covariance that it should have."""

import torch


def assert_autocovariance(series, correlation):
    """Each row of `series` is one step's noise, in units of σC. It allows five standard errors."""
    series, steps = series.double().cpu(), len(series)
    mixing = torch.eye(steps) - correlation * torch.diag(torch.ones(steps - 1), -1)
    margin = 5 * (1 + correlation**2) * (2 / series.shape[1]) ** 0.5
    error = series @ series.T / series.shape[1] - mixing @ mixing.T
    assert error.abs().max() < margin < 0.1, error


def noise_of_steps(model, optimizer, batches, flat):
    """Trains with losses of zero, and returns the noisy gradients."""
    found = []
    for x in batches:
        optimizer.zero_grad()
        optimizer.clipper.backward(0 * model(x).sum(1))
        optimizer.step()
        if not optimizer.accumulating:
            scale = optimizer.noise_multiplier * optimizer.max_grad_norm
            grads = flat([parameter.grad for parameter in model.parameters()])
            found.append(grads * optimizer.expected_batch_size / scale)
    return torch.stack(found)
