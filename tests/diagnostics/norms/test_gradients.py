"""`per_sample_gradients` and `NormMonitor`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdp
from tests.diagnostics.norms.support import close, tied_and_derived
from tests.engine.rows.programs import masked_apart
from tests.training import make_private
from tests.truth import Lambda, assert_sums, every_layer, loop, mlp, wavy_losses

MODELS = {"every_layer": every_layer, "tied_and_derived": tied_and_derived}


def case(name):
    return MODELS[name]().double(), torch.randint(11, (5, 6))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "options",
    [{}, {"schedule": "two_pass", "clipping": "per_layer", "loss_scale": 8.0}, {"routes": "keep"}],
)
@pytest.mark.parametrize("scalar", [False, True])
def test_gradients_match_the_loop_and_nothing_is_written(name, options, scalar):
    model, ids = case(name)
    truth, clipper = loop(model, [ids]), fastdp.Clipper(model, 1.0, **options)
    losses = wavy_losses(model, ids)
    close(fastdp.per_sample_gradients(clipper, losses.mean() if scalar else losses), truth.grads)
    assert clipper.norms is None
    assert all(parameter.grad is None for parameter in model.parameters())
    clipper.backward(losses)
    close(clipper.norms, truth.norms)


@pytest.mark.parametrize("name", ["gpt2", "lora_moved"])
def test_stock_models(name):
    from tests.models.zoo import ZOO

    model, inputs, losses = ZOO[name].build(), ZOO[name].inputs(3, 5), ZOO[name].losses
    truth, monitor = loop(model, inputs, losses), fastdp.NormMonitor(model)
    found = fastdp.per_sample_gradients(monitor, losses(model, *inputs))
    close(found, truth.grads, rtol=1e-4, atol=1e-5)
    monitor.backward(losses(model, *inputs))
    grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    close(grads, {name: g.mean(0) for name, g in truth.grads.items()}, rtol=1e-4, atol=1e-5)
    close(monitor.norms, truth.norms, rtol=1e-4)


def test_parameters_are_chosen_by_name_module_or_identity():
    model, ids = case("tied_and_derived")
    truth, clipper = loop(model, [ids]), fastdp.Clipper(model, 1.0)
    losses, passes = wavy_losses(model, ids), []
    fastdp.per_sample_gradients(clipper, losses)
    losses.register_hook(passes.append)
    found = fastdp.per_sample_gradients(clipper, losses, ["unused", model.gain, "head.weight"])
    assert len(passes) == 1
    expected = {name: truth.grads[name] for name in ("unused.weight", "unused.bias", "gain")}
    close(found, expected | {"head.weight": truth.grads["table.weight"]})
    for choice, why in [("un", "not a parameter"), (ids, "not a parameter"), ("frozen", "frozen")]:
        with pytest.raises(ValueError, match=why):
            fastdp.per_sample_gradients(clipper, losses, choice)
    with pytest.raises(TypeError, match="names or parameters"):
        fastdp.per_sample_gradients(clipper, losses, [model.head])


def test_empty_batches_foreign_losses_and_mixing():
    model, other, x = mlp(3, 2), mlp(3, 2), torch.randn(4, 3)
    clipper, _ = fastdp.Clipper(model, 1.0), fastdp.Clipper(other, 1.0)
    for losses in (wavy_losses(model, x[:0]), torch.zeros(0)):
        assert fastdp.per_sample_gradients(clipper, losses)["0.weight"].shape == (0, 2, 3)
    with pytest.raises(ValueError, match="clipper's uncompiled model"):
        fastdp.per_sample_gradients(clipper, other(x).mean())
    assert other[0].weight.grad is None
    with pytest.raises(fastdp.FastDPError, match="mixes samples"):
        fastdp.per_sample_gradients(clipper, model(x).softmax(0)[:, 0])
    truth = loop(model, [x])
    clipper.backward(wavy_losses(model, x))
    assert_sums(model, truth, 1.0)


def test_the_engines_loss_is_looked_at_without_being_accounted():
    engine, model, optimizer, criterion, loader = make_private(
        grad_sample_mode="ghost", criterion=nn.CrossEntropyLoss()
    )
    x, y = next(iter(loader))
    truth = loop(model._module, [x, y], lambda m, x, y: F.cross_entropy(m(x), y))
    loss = criterion(model(x), y)
    close(fastdp.per_sample_gradients(model, loss), truth.grads)
    report = fastdp.NormReport(optimizer)
    for batch in loader:
        report.add(criterion(model(batch[0]), batch[1]))
    assert report.samples and not len(engine.accountant)
    x, y = next(iter(loader))
    criterion(model(x), y).backward()
    assert fastdp.gradient_stats(optimizer).samples == len(x)
    optimizer.step()
    assert len(engine.accountant) == 1


def assert_same_grads(model, plain):
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        assert (found.grad is None) == (expected.grad is None)
        if found.grad is not None:
            close(found.grad, expected.grad, equal_nan=True)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("scalar", [False, True])
def test_monitored_training_is_ordinary_training(name, reduction, scalar):
    model, ids = case(name)
    plain, reduce = copy.deepcopy(model), getattr(torch, reduction)
    monitor = fastdp.NormMonitor(model, loss_reduction=reduction)
    for batch in (ids, ids[:3], ids[:1]):
        losses = wavy_losses(model, batch)
        reduce(losses).backward() if scalar else monitor.backward(losses)
        reduce(wavy_losses(plain, batch)).backward()
        assert_same_grads(model, plain)
        close(monitor.norms, loop(plain, [batch]).norms)
    stats = fastdp.gradient_stats(monitor)
    assert stats.clipped_fraction == 0
    assert stats.unclipped_grad_norm == stats.grad_norm > 0


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e200])
@pytest.mark.parametrize("width", [1, 8])
def test_the_monitor_drops_no_sample(bad, width):
    model = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 9)).double()
    plain, x = copy.deepcopy(model), torch.randn(4, 3, dtype=torch.float64)
    x[1, 0] = bad
    inputs = [x.clone().requires_grad_() for _ in range(2)]
    monitor = fastdp.NormMonitor(model)
    monitor.backward(model(inputs[0]).sum(1))
    plain(inputs[1]).sum(1).mean().backward()
    assert_same_grads(model, plain)
    close(inputs[0].grad, inputs[1].grad)
    assert monitor.norms.isfinite().tolist() == [True, False, True, True]
    assert fastdp.gradient_stats(monitor).non_finite == 1


@pytest.mark.parametrize("spoiled", [[1], [0, 1, 2, 3]])
@pytest.mark.parametrize("rows", ["batch_first", "folded", "packed"])
@pytest.mark.parametrize("last", [torch.clone, masked_apart], ids=["proved", "probed"])
def test_rows_that_the_probe_cannot_place_stay_in_the_sum(last, rows, spoiled):
    """The probe sees nothing of a spoiled sample, and nothing at all behind a zero weight."""

    def forward(m, x):
        if rows == "packed":
            valid = torch.arange(3) < torch.tensor([1, 3, 2, 3])[:, None]
            hidden = m.up(m.down(x[valid]))
            return hidden.new_zeros(4, 3, 2).index_put((valid,), hidden)
        return m.up(m.down(x.flatten(0, 1) if rows == "folded" else x)).view(4, 3, 2)

    model = Lambda(
        lambda m, x: last(forward(m, x)), down=nn.Linear(5, 2), up=nn.Linear(2, 2)
    ).double()
    nn.init.zeros_(model.up.weight)
    plain, x = copy.deepcopy(model), torch.randn(4, 3, 5, dtype=torch.float64)
    weights = torch.ones(4).index_fill(0, torch.tensor(spoiled), torch.nan)
    monitor = fastdp.NormMonitor(model)
    monitor.backward(wavy_losses(model, x) * weights)
    (wavy_losses(plain, x) * weights).mean().backward()
    assert_same_grads(model, plain)
    assert monitor.norms[spoiled].isnan().all()
    if rows == "batch_first":
        assert torch.equal(monitor.norms.isnan(), weights.isnan())
        losses, report = wavy_losses(model, x) * weights, fastdp.NormReport(monitor)
        report.add(losses)
        assert report.non_finite == len(spoiled)
        grads = fastdp.per_sample_gradients(monitor, losses)["down.bias"]
        assert torch.equal(grads.isnan().all(1), weights.isnan())


def test_a_monitor_refuses_to_leave_ranks_unaveraged():
    from torch.testing._internal.distributed import fake_pg

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=fake_pg.FakeStore())
    try:
        model = nn.parallel.DistributedDataParallel(mlp(3, 2))
        monitor = fastdp.NormMonitor(model)
        with pytest.raises(fastdp.FastDPError, match="over ranks"):
            monitor.backward(wavy_losses(model, torch.randn(4, 3)))
    finally:
        torch.distributed.destroy_process_group()


def test_a_mean_over_valid_tokens_is_monitored_as_the_manual_says():
    model, ids = case("tied_and_derived")
    plain, labels = copy.deepcopy(model), ids.masked_fill(ids < 4, -100)
    monitor = fastdp.NormMonitor(model)
    sums = F.cross_entropy(model(ids).mT, labels, reduction="none").sum(1)
    monitor.backward(sums * len(sums) / (labels != -100).sum())
    F.cross_entropy(plain(ids).mT, labels).backward()
    assert_same_grads(model, plain)


def test_a_monitor_never_passes_for_a_clipper():
    model = mlp(3, 2)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    earlier = fastdp.DPOptimizer(inner, fastdp.Clipper(model, 1.0), 1.0, 4)
    monitor = fastdp.NormMonitor(model)
    model(torch.randn(4, 3)).mean().backward()
    with pytest.raises(fastdp.FastDPError, match="took over"):
        earlier.step()
    with pytest.raises(TypeError, match="NormMonitor"):
        fastdp.DPOptimizer(inner, monitor, 1.0, 4)
    later = fastdp.DPOptimizer(inner, fastdp.Clipper(model, 1.0), 1.0, 4)
    with pytest.raises(fastdp.FastDPError, match="not clipped"):
        later.step()
