"""What ordinary training loops do, and a private one must not do in silence."""

import copy
import gc
import itertools
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import fastdp
from fastdp import FastDPError
from tests.training import (
    backward,
    make_private,
    records,
    repeatable_sampling,  # noqa: F401
    small_model,
    train,
    weights,
)
from tests.truth import Lambda, flat_grad

BATCH = records()[:30]


def bare():
    model = small_model()
    clipper = fastdp.Clipper(model, 0.9)
    return model, fastdp.DPOptimizer(torch.optim.SGD(model.parameters(), 0.1), clipper, 1.0, 30)


def test_the_result_of_make_private_is_ignored():
    model, loader = small_model(), DataLoader(records(), 30)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), weights(model)
    make_private(model=model, optimizer=optimizer, loader=loader)
    gc.collect()
    with pytest.raises(FastDPError, match="make_private returned"):
        train(model, optimizer, loader)
    assert weights(model).equal(before)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adafactor])
@pytest.mark.parametrize("ending", ["to_standard_module", "cleanup"])
def test_a_rebuilt_optimizer_steps_only_once_private_training_has_ended(kind, ending):
    _, model, private, loader = make_private()
    train(model, private, loader)
    private.zero_grad()
    del private
    gc.collect()
    rebuilt, before = kind(list(model.parameters())[-1:], lr=0.1), weights(model)
    with pytest.raises(FastDPError, match=r"stepped directly.*to_standard_module"):
        train(model, rebuilt, loader)
    assert weights(model).equal(before)
    getattr(model, ending)()
    train(model, rebuilt, [BATCH])
    assert not weights(model).equal(before)


def test_a_second_dp_optimizer_that_accounts_nothing_is_refused():
    _, model, private, loader = make_private()
    other = fastdp.DPOptimizer(torch.optim.SGD(model.parameters(), 0.1), private.clipper, 0.0, 30)
    with pytest.raises(FastDPError, match="not the one that accounts"):
        train(model, other, loader)


def test_other_models_and_a_bare_clipper_step_freely():
    guarded = make_private()
    for model in (small_model(), copy.deepcopy(guarded[1]), bare()[0]):
        before = weights(model)
        train(model, torch.optim.SGD(model.parameters(), 0.1), [BATCH])
        assert not weights(model).equal(before)


@pytest.mark.parametrize("first", [0, 2])
def test_clip_grad_norm_is_refused_under_the_engine(first):
    engine, model, optimizer, loader = make_private()
    batches = iter(loader)
    train(model, optimizer, itertools.islice(batches, first))
    optimizer.zero_grad()
    backward(model, next(batches))
    before = weights(model)
    clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(FastDPError, match="clip_grad_norm_"):
        optimizer.step()
    assert weights(model).equal(before) and len(engine.accountant) == first


def test_clip_grad_norm_is_warned_of_elsewhere():
    model, optimizer = bare()
    backward(model, BATCH)
    clip_grad_norm_(model.parameters(), 1.0)
    with pytest.warns(UserWarning, match="clip_grad_norm_"):
        optimizer.step()


def test_reading_the_norm_and_clearing_in_any_way_pass():
    engine, model, optimizer, loader = make_private()
    clearings = [optimizer.zero_grad, model.zero_grad, lambda: model.zero_grad(set_to_none=False)]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for batch, clear in zip(loader, [*clearings, optimizer.zero_grad], strict=True):
            backward(model, batch)
            clip_grad_norm_(model.parameters(), torch.inf)
            optimizer.step()
            clear()
    assert len(engine.accountant) == 4


def test_a_missing_zero_grad():
    _, model, optimizer, loader = make_private()
    batches = iter(loader)
    train(model, optimizer, [next(batches)])
    with pytest.raises(FastDPError, match="zero_grad"):
        backward(model, next(batches))
    model, optimizer = bare()
    train(model, optimizer, [BATCH])
    with pytest.warns(UserWarning, match="zero_grad"):
        backward(model, BATCH)


def test_make_private_with_epsilon_again_says_what_the_noise_has_become():
    engine, model = fastdp.PrivacyEngine(accountant="rdp"), small_model()

    def again():
        return engine.make_private_with_epsilon(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 0.1),
            data_loader=DataLoader(records(), 30),
            target_epsilon=3.0,
            target_delta=1e-5,
            epochs=1,
            max_grad_norm=1.0,
        )

    train(*again())
    with pytest.warns(UserWarning, match=r"has spent ε=(2\.9\d|3) already"):
        train(*again())
    assert engine.get_epsilon(1e-5) <= 3


def test_disjoint_batches_accumulate_into_one_step():
    found = []
    for size, accumulated in ((60, 1), (30, 2)):
        options = {"poisson_sampling": False, "noise_multiplier": 0.0}
        _, model, optimizer, loader = make_private(loader=DataLoader(records(), size), **options)
        for number, batch in enumerate(loader, 1):
            backward(model, batch)
            if number % accumulated == 0:
                optimizer.step()
                optimizer.zero_grad()
        found.append(weights(model))
    torch.testing.assert_close(*found, rtol=1e-12, atol=0)


def test_the_ghost_criterion_names_shape_for_folded_tokens():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5))
    loader = DataLoader(TensorDataset(torch.randint(5, (40, 3))), 10)
    options = {"grad_sample_mode": "ghost", "criterion": nn.CrossEntropyLoss()}
    _, model, _, criterion, loader = make_private(model=model, loader=loader, **options)
    (ids,) = next(iter(loader))
    with pytest.raises(FastDPError, match="shape="):
        criterion(model(ids).flatten(0, 1), ids.flatten()).backward()
    criterion(model(ids).flatten(0, 1), ids.flatten(), shape=ids.shape).backward()


def test_a_refusal_names_the_engines_clipper():
    _, model, _, loader = make_private()
    x, y = next(iter(loader))
    with pytest.raises(FastDPError, match=r"optimizer\.clipper\.backward"):
        F.cross_entropy(model(x), y).sqrt().backward()


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_model_that_cannot_take_an_empty_batch_names_pad_empty(by_keyword):
    model = Lambda(lambda m, x: m.layer(x.view(len(x), -1)), layer=nn.Linear(4, 2))
    model.forward = lambda x: model.function(model, x)
    fastdp.Clipper(model, 1.0)
    with pytest.raises(RuntimeError, match=r"(?s)cannot reshape.*pad_empty"):
        model(x=torch.zeros(0, 4)) if by_keyword else model(torch.zeros(0, 4))
    with pytest.raises(RuntimeError) as other:
        model(torch.zeros(3, 5))
    assert "pad_empty" not in str(other.value)


def muon_and_adamw(model):
    by_rank = [[p for p in model.parameters() if p.dim() == rank] for rank in (2, 1)]
    return [torch.optim.Muon(by_rank[0], lr=0.1), torch.optim.AdamW(by_rank[1], lr=0.1)]


def test_muon_for_the_matrices_with_adamw_for_the_rest():
    model, plain = small_model(), small_model()
    engine, model, optimizer, loader = make_private(model=model, optimizer=muon_and_adamw(model))
    schedule, parts = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), muon_and_adamw(plain)
    for step, batch in enumerate(loader):
        train(model, optimizer, [batch])
        schedule.step()
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        for own, private in zip(plain.parameters(), model.parameters(), strict=True):
            own.grad = private.grad.clone()
        for part in parts:
            part.param_groups[0]["lr"] = 0.1 * 0.5**step
            part.step()
    assert weights(model).equal(weights(plain)) and len(engine.accountant) == 4


@pytest.mark.parametrize(
    "repeat",
    [
        lambda data: Subset(data, [0, 1, 2, 1]),
        lambda data: Subset(data, torch.tensor([5, 5])),
        lambda data: Subset(Subset(data, [3, 4, 5]), [2, -1]),
        lambda data: ConcatDataset([data, Subset(data, [7])]),
    ],
)
def test_a_record_that_is_listed_twice_is_refused(repeat):
    with pytest.raises(FastDPError, match="holds a record 2 times"):
        make_private(loader=DataLoader(repeat(records()), 2))


def test_disjoint_parts_of_a_dataset_pass():
    parts = torch.utils.data.random_split(records(), [0.5, 0.5])
    assert len(make_private(loader=DataLoader(ConcatDataset([*parts, records(30)]), 30))[-1]) == 5


@pytest.mark.parametrize("option", ["noise_multiplier", "max_grad_norm"])
def test_an_argument_that_would_overflow_the_weights_is_refused(option):
    model = small_model().float()
    with pytest.raises(ValueError, match=option):
        make_private(model=model, **{option: 1e300})
    train(model, torch.optim.SGD(model.parameters(), 0.1), [(BATCH[0].float(), BATCH[1])])


def interrupt_at(line, call):
    """Runs `call` with Ctrl-C at that line of fastdp. Returns whether it got that far."""
    count = itertools.count()

    def trace(frame, event, _):
        if "/fastdp/" not in frame.f_code.co_filename or "/ops/" in frame.f_code.co_filename:
            return None
        if event == "line" and next(count) == line:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
        torch.set_grad_enabled(True)  # It may have struck as `no_grad` was being left.
    return False


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_after_ctrl_c_at_any_line_of_a_step_no_record_counts_twice_and_no_step_is_lost():
    data = TensorDataset(torch.ones(2, 1))
    for line in itertools.count():
        options = {"noise_multiplier": 0.0, "max_grad_norm": 0.5, "loss_reduction": "sum"}
        layer = nn.Linear(1, 1, bias=False)
        inner, start = torch.optim.SGD(layer.parameters(), 1.0), weights(layer)
        engine, model, optimizer, loader = make_private(
            None, layer, DataLoader(data, 2), inner, **options
        )
        model(*next(iter(loader))).sum().backward()
        if not interrupt_at(line, optimizer.step):
            break
        # As in a notebook whose cell is run again, and which clears only after its step.
        try:
            model(*next(iter(loader))).sum().backward()
            optimizer.step()
            assert flat_grad(model).norm() <= 1.0001, line
        except FastDPError:
            pass
        assert (weights(layer) - start).norm() <= 1.0001 * len(engine.accountant), line
        with pytest.raises(FastDPError):
            inner.step()
    assert line > 100
