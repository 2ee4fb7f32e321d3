"""A plain `loss.backward()` is exact or refused."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import fastdp
from fastdp import FastDPError
from tests.truth import Lambda, assert_sums, flat_grad, loop, mlp, stock_copy

B, T, CLASSES = 6, 4, 5


def token_loss(z, y, **options):
    return F.cross_entropy(z.view(-1, CLASSES), y.view(-1), **options)


MEANS = {
    "cross entropy": lambda z, y: F.cross_entropy(z[:, 0], y[:, 0]),
    "smoothed": lambda z, y: F.cross_entropy(z[:, 0], y[:, 0], label_smoothing=0.1),
    "soft labels": lambda z, y: F.cross_entropy(z[:, 0], F.one_hot(y[:, 0], CLASSES).to(z)),
    "folded tokens": token_loss,
    "tokens": lambda z, y: F.cross_entropy(z.mT, y),
    "mse": lambda z, y: F.mse_loss(z[..., 0], y.to(z)),
    "bce": lambda z, y: F.binary_cross_entropy_with_logits(z[..., 0], (y > 1).to(z)),
    "two terms": lambda z, y: 0.5 * token_loss(z, y) - z.abs().mean() / 4 + 1,
    "sum over batch size": lambda z, y: z.square().sum() / len(z),
}
SUMS = {
    "sum": lambda z, y: z.sin().sum() / 7,
    "ignored tokens": lambda z, y: token_loss(z, y, ignore_index=1, reduction="sum"),
}


@pytest.fixture
def batch():
    return torch.randn(B, T, 3), torch.randint(CLASSES, (B, T))


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("case", MEANS | SUMS)
def test_matches_the_loop_however_it_is_split(case, schedule, batch):
    model, (x, y), loss_fn = mlp(3, 7, CLASSES), batch, (MEANS | SUMS)[case]
    truth = loop(model, batch, lambda model, x, y: loss_fn(model(x), y))
    reduction = "mean" if case in MEANS else "sum"
    fastdp.Clipper(model, truth.middle_bound, loss_reduction=reduction, schedule=schedule)
    for part in (slice(0, 3), slice(3, 4), slice(4, 4), slice(4, 6)):
        loss_fn(model(x[part]), y[part]).backward()
    assert_sums(model, truth, truth.middle_bound)


def masked_mean(z, y):
    return (z[..., 0] * (y > 0)).sum() / (y > 0).sum()


REFUSED = {
    "valid tokens": (lambda z, y: token_loss(z, y, ignore_index=1), "valid tokens"),
    "masked mean": (masked_mean, "valid tokens"),
    "masked mean, as a number": (lambda z, y: z.sum() / (y > 0).sum().item(), "loss_reduction"),
    "selected": (lambda z, y: z[torch.arange(T).expand(B, T) < 2].sin().mean(), "valid tokens"),
    "a count that equals B": (lambda z, y: z[..., 0].sum() / torch.ones(B).sum(), "valid tokens"),
    "class weights": (lambda z, y: token_loss(z, y, weight=torch.rand(CLASSES)), "class weight"),
    "sum": (lambda z, y: z.sum(), "loss_reduction"),
    "root": (lambda z, y: z.square().mean().sqrt(), "Sqrt"),
    "product": (lambda z, y: z.mean() * z.mean(), "Mul"),
    "maximum": (lambda z, y: z.max(), "Max"),
    "one sample's": (lambda z, y: z.mean((1, 2))[0], "Select"),
    "contrastive": (lambda z, y: F.cross_entropy(z[:, 0] @ z[:, 1].T, torch.arange(B)), "contrast"),
    "time-major terms": (lambda z, y: z.transpose(0, 1).reshape(-1).sin().mean(), "batch-first"),
    "grad scaler": (lambda z, y: torch.amp.GradScaler("cpu").scale(z.mean()), "loss_scale"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case, batch):
    model, (x, y), (loss_fn, message) = mlp(3, CLASSES), batch, REFUSED[case]
    fastdp.Clipper(model, 1.0)
    with pytest.raises(FastDPError, match=message):
        loss_fn(model(x), y).backward()
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("backward", "message"),
    [
        (lambda m, x: m(x).mean().backward(), "loss_reduction"),
        (lambda m, x: F.cross_entropy(m(x), torch.rand(B, 2)).backward(), "loss_reduction"),
        (lambda m, x: sum(m(row).sum() for row in x.split(1)).backward(), "several forward calls"),
        (lambda m, x: (m(x).sum() + m(-x).sum()).backward(), "several forward calls"),
        (lambda m, x: (m(x).sum() + m(x[:2]).sum()).backward(), "one batch"),
        (lambda m, x: m(x).sum().backward(retain_graph=True), "retain_graph"),
        (lambda m, x: m(x).sum().backward(create_graph=True), "create_graph"),
        (lambda m, x: m(x).backward(torch.ones(B, 2)), "gradient"),
        (lambda m, x: torch.autograd.backward([m(x).sum(), m(x).sum()]), "several tensors"),
    ],
)
def test_ambiguous_calls_are_refused(backward, message):
    model = mlp(3, 2)
    fastdp.Clipper(model, 1.0, loss_reduction="sum")
    with pytest.raises(FastDPError, match=message):
        backward(model, torch.randn(B, 3))


def test_a_loss_computed_inside_the_model(batch):
    model = Lambda(lambda m, x, y: {"loss": token_loss(m.body(x), y)}, body=mlp(3, CLASSES))
    truth = loop(model, batch, lambda model, x, y: model(x, y)["loss"])
    fastdp.Clipper(model, truth.middle_bound)
    model(*batch)["loss"].backward()
    assert_sums(model, truth, truth.middle_bound)


def test_a_frozen_private_model_passes_gradients_to_another():
    critic, generator, z = mlp(3, 1), mlp(2, 3), torch.randn(B, 2)
    expected = stock_copy(generator)
    stock_copy(critic)(expected(z)).mean().backward()
    fastdp.Clipper(critic.requires_grad_(False), 1e-3)
    critic(generator(z)).mean().backward()
    assert torch.equal(flat_grad(generator), flat_grad(expected))


def test_outputs_behave_as_plain_tensors():
    model, x = mlp(3, 2), torch.randn(B, 3)
    expected = model(x).mean()
    fastdp.Clipper(model, 1.0)
    loss = model(x).mean()
    assert f"{loss:.3f} {loss}" == f"{expected:.3f} {expected}"
    assert repr(loss).split(",")[0] == repr(expected).split(",")[0]
    for plain in (loss.detach(), model(x).argmax(1), pickle.loads(pickle.dumps(loss))):
        assert type(plain) is torch.Tensor
