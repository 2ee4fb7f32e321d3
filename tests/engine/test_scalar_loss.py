"""A plain `loss.backward()` is exact or refused."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import fastdp
from fastdp import FastDPError
from tests.truth import Lambda, assert_sums, flat_grad, loop, loop_over_losses, mlp, stock_copy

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
    "mean of a scalar": lambda z, y: token_loss(z, y).mean(),
    "stack of terms": lambda z, y: torch.stack([token_loss(z, y), z.square().mean()]).sum(),
    "as many terms as samples": lambda z, y: torch.stack(
        [z.sin().mean(), z.mean(), -z.exp().mean()]
    ).mean(),
    "stack of samples": lambda z, y: torch.stack(
        [one.sin().sum() for one in z] or [z.sum()]
    ).mean(),
    "equally many ignored": lambda z, y: token_loss(z, F.pad(y[:, 1:], (0, 1), value=-100)),
    "a count of equally many": lambda z, y: (
        token_loss(z, F.pad(y[:, 1:], (0, 1), value=-100), reduction="sum") / (y[:, 1:] >= 0).sum()
    ),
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
        (lambda m, x: sum(m(half).sum() for half in x.chunk(2)).backward(), "parts of one batch"),
        (lambda m, x: (m(x).sum() + m[0].weight.square().sum()).backward(), "parameters alone"),
        (lambda m, x: (m(x).sum() + m(x[:2]).sum()).backward(), "one batch"),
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


def proximal(model, x, y):
    distances = sum((p - 0.1).square().sum() for p in model.parameters())
    return F.cross_entropy(model(x), y) + 0.05 * distances


OF_THE_MODEL = {
    "a term of parameters alone": proximal,
    "two forward calls": lambda m, x, y: F.cross_entropy(m(x), y) + F.cross_entropy(m(x.sin()), y),
    "siamese": lambda m, x, y: F.mse_loss(m(x), m(x.sin())),
}


@pytest.mark.parametrize("schedule", ["one_pass", "two_pass"])
@pytest.mark.parametrize("case", OF_THE_MODEL)
def test_terms_beyond_one_output_match_the_loop_however_it_is_split(case, schedule):
    model, x, y = mlp(3, 7, CLASSES), torch.randn(B, 3), torch.randint(CLASSES, (B,))
    truth = loop(model, [x, y], OF_THE_MODEL[case])
    fastdp.Clipper(model, truth.middle_bound, schedule=schedule)
    for part in (slice(0, 3), slice(3, 4), slice(4, 4), slice(4, 6)):
        OF_THE_MODEL[case](model, x[part], y[part]).backward()
    assert_sums(model, truth, truth.middle_bound)


def test_a_retained_graph_cannot_add_its_samples_twice():
    model, x = mlp(3, 2), torch.randn(B, 3)
    truth = loop(model, [x], lambda model, x: model(x).sin().mean())
    fastdp.Clipper(model, truth.middle_bound)
    loss = model(x).sin().mean()
    for _ in range(2):
        model.zero_grad()
        loss.backward(retain_graph=True)
        with pytest.raises(FastDPError, match="twice"):
            loss.backward()
        assert_sums(model, truth, truth.middle_bound)


@pytest.mark.parametrize("samples", [1, 3, B])
def test_a_first_argument_that_all_samples_share(samples):
    model = Lambda(lambda m, scale, x: m.body(scale * x), body=mlp(3, 2))
    scale, x = torch.randn(1, 3), torch.randn(samples, 3)
    truth = loop(model, [x], lambda model, x: model(scale.to(x), x).sin().mean())
    fastdp.Clipper(model, truth.middle_bound)
    model(scale, x).sin().mean().backward()
    assert_sums(model, truth, truth.middle_bound)


def test_concatenated_views_are_refused_after_a_step_with_one():
    model, x = mlp(3, 4, 2), torch.randn(B, 3)
    fastdp.Clipper(model, 1.0)
    model(x).sin().mean().backward()
    with pytest.raises(FastDPError, match="batch-first"):
        torch.cat([model(x), model(-x)]).sin().mean().backward()


def test_batch_first_attention_at_first_with_as_many_samples_as_rows():
    attention = torch.nn.MultiheadAttention(4, 2, batch_first=True)
    model, x = Lambda(lambda m, x: m.body(x, x, x)[0], body=attention), torch.randn(5, 5, 4)
    truth = loop(model, [x], lambda model, x: model(x).sin().mean())
    fastdp.Clipper(model, truth.middle_bound)
    model(x).sin().mean().backward()
    assert_sums(model, truth, truth.middle_bound)


def test_a_mean_over_the_batch_is_refused_with_as_many_samples_as_rows():
    model = mlp(3, 2)
    fastdp.Clipper(model, 1.0)
    with pytest.raises(FastDPError, match="batch-first"):
        model(torch.randn(4, 4, 3)).mean(0).sin().mean().backward()


def test_the_fused_loss_on_a_frozen_trunk():
    def loss(model, ids):
        return fastdp.losses.fused_cross_entropy(model(ids), model.head.weight, ids).mean()

    trunk, head = torch.nn.Embedding(9, 4).requires_grad_(False), torch.nn.Linear(4, 9, bias=False)
    model, ids = (
        Lambda(lambda m, ids: m.trunk(ids), trunk=trunk, head=head),
        torch.randint(9, (3, 5)),
    )
    truth = loop(model, [ids], loss)
    fastdp.Clipper(model, truth.middle_bound)
    loss(model, ids).backward()
    assert_sums(model, truth, truth.middle_bound)


@pytest.mark.parametrize(
    "term", [lambda w, x: w[x.argmax(1) % 2], lambda w, x: x @ w.T, lambda w, x: w[0] - x]
)
def test_a_term_of_the_batch_is_not_taken_for_one_of_parameters(term):
    model, x = mlp(3, 2), torch.randn(B, 3)
    fastdp.Clipper(model, 1.0)
    with pytest.raises(FastDPError, match="depends on the batch"):
        (model(x).mean() + term(model[0].weight, x).square().mean()).backward()


STACKS = {
    "views": lambda m, x: torch.stack([m(x * k)[0].sin().mean() for k in (1, 2, 3)]).mean(),
    "heads": lambda m, x: torch.stack([one.sin().mean() for one in m(x)]).mean(),
}


@pytest.mark.parametrize("samples", [2, 3, 6])
@pytest.mark.parametrize("case", STACKS)
def test_a_stack_of_as_many_terms_as_samples(case, samples):
    heads = torch.nn.ModuleList(mlp(3, 2) for _ in range(3))
    model, x = (
        Lambda(lambda m, x: [head(x) for head in m.heads], heads=heads),
        torch.randn(samples, 3),
    )
    truth = loop_over_losses(model, lambda m: [STACKS[case](m, row.double()) for row in x.split(1)])
    fastdp.Clipper(model, truth.middle_bound)
    STACKS[case](model, x).backward()
    assert_sums(model, truth, truth.middle_bound)


def test_a_stack_that_could_be_either_is_refused():
    model = Lambda(
        lambda m, x: torch.stack([m.body(one).sin().mean() for one in x]), body=mlp(3, 2)
    )
    x = torch.randn(4, 5, 3)
    truth = loop(model, [x], lambda model, x: model(x))
    fastdp.Clipper(model, truth.middle_bound)
    model(x).mean().backward()
    assert_sums(model, truth, truth.middle_bound)
    with pytest.raises(FastDPError, match="samples, or views"):
        model(x[:, :4]).mean().backward()
