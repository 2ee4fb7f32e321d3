"""What the tests of both trainers share: records, scripted draws, and the loop they must equal."""

import copy

import torch

import fastdp
from fastdp.privacy.sampling import PoissonSampler
from tests.truth import stock_copy

VOCABULARY, RECORDS = 61, 12
LEARNING_RATE = 0.5
# Larger than the expected batch, empty, a single record, and an ordinary one.
DRAWS = [[0, 2, 3, 5, 6, 9, 11], [], [4], [1, 2, 7, 10]]


def script_draws(monkeypatch, draws=DRAWS):
    """A draw is used up only when the sampler is asked for it."""
    waiting = [*draws]

    def scripted(sampler):
        return (waiting.pop(0) if waiting else [] for _ in range(sampler.steps))

    monkeypatch.setattr(PoissonSampler, "draws", scripted)


def script_users(monkeypatch, draws):
    """The same for units, of which each rank takes its own."""
    waiting = [*draws]
    monkeypatch.setattr(
        PoissonSampler, "_draw", lambda _, own, *__: [u for u in waiting.pop(0) if u in own]
    )


# Of each record. The users are numbered in the order of their first records, and have 1 to 5 each.
USERS = [0, 1, 1, 2, 1, 3, 2, 1, 4, 3, 1, 3]
USER_DRAWS = [[0, 1, 2, 4], [], [1], [2, 3]]


def by_user(loss):
    """The loss of a user, from that of a record."""

    def mean(model, user):
        return torch.stack([loss(model, i) for i in range(RECORDS) if USERS[i] == user]).mean()

    return mean


def token_lists(count=RECORDS):
    generator = torch.Generator().manual_seed(1)
    lengths = (3 + (5 * i) % 7 for i in range(count))
    return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


def epsilon_of(noise, rate, steps):
    accountant = fastdp.Accountant("rdp")
    accountant.step(noise_multiplier=noise, sample_rate=rate, steps=steps)
    return accountant.get_epsilon(1e-5)


def weights(model):
    return torch.cat(
        [p.detach().double().flatten() for p in model.parameters() if p.requires_grad]
    ).cpu()


class Reference:
    """DP-SGD without noise, in float64 and one unpadded record at a time.

    `loss(model, i)` is the loss of record i. The bound is set to clip about half of the records.
    """

    def __init__(self, model, loss, telling=DRAWS[0]):
        self.model, self.loss = stock_copy(model).double().eval(), loss
        self.start = weights(self.model)
        norms = [self._gradient(self.model, i).norm() for i in telling]
        self.bound = torch.stack(norms).median().item()

    def _gradient(self, model, i):
        parameters = [p for p in model.parameters() if p.requires_grad]
        grads = torch.autograd.grad(self.loss(model, i), parameters, materialize_grads=True)
        return torch.cat([grad.flatten() for grad in grads])

    def update(self, draws, divisor):
        model = copy.deepcopy(self.model)
        parameters = [p for p in model.parameters() if p.requires_grad]
        for draw in draws:
            grads = [self._gradient(model, i) for i in draw]
            total = sum(g * (self.bound / g.norm()).clamp(max=1) for g in grads)
            moved = weights(model) - LEARNING_RATE * total / divisor
            torch.nn.utils.vector_to_parameters(moved, parameters)
        return weights(model) - self.start

    def assert_reached(self, trained, draws=DRAWS, divisor=6, tolerance=1e-4):
        trained = trained if isinstance(trained, torch.Tensor) else weights(trained)
        update = self.update(draws, divisor)
        error = (trained.cpu() - self.start - update).norm() / update.norm()
        assert error < tolerance, f"the update is off by {error:.1e}"


def assert_noise(update, std):
    """Allows five standard errors."""
    margin = 5 / len(update) ** 0.5
    assert abs(update.mean()) < margin * std
    assert abs(update.std() / std - 1) < margin / 2**0.5 < 0.05
