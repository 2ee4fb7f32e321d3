"""Privacy by user: units are drawn whole, and clipped whole."""

import collections
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import fastdp
from fastdp.privacy.draws import Draw, spans
from tests.training import make_private, repeatable_sampling, weights  # noqa: F401
from tests.truth import Lambda, mlp, randomised, stock_copy

# Interleaved, with sizes 1, 7, 2, 3, 1 and 4.
USERS = [*"abbcbdbcdbdebffbff"]
BOUND = 1.5  # It clips some of the users.


def data(users=USERS):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(len(USERS), 3, 4, generator=generator, dtype=torch.float64)
    y = torch.randint(2, (len(USERS),), generator=generator)
    kept = [i for i, user in enumerate(USERS) if user in users]
    return TensorDataset(x[kept], y[kept]), [USERS[i] for i in kept]


def network():
    def forward(self, x):
        return self.head(self.norm(self.body(x + self.shift)).mean(1))

    torch.manual_seed(0)
    parts = {"body": mlp(4, 6, 5), "norm": nn.LayerNorm(5), "head": nn.Linear(5, 2)}
    return randomised(Lambda(forward, shift=nn.Parameter(torch.zeros(4)), **parts)).double()


def looped(reduction="mean", clipping="flat", penalty=0.0):
    """The sum over the users, each alone in a batch."""
    model, (dataset, _), total = stock_copy(network()), data(), 0
    layers = [name.rpartition(".")[0] for name, _ in model.named_parameters()]
    for user in dict.fromkeys(USERS):
        x, y = dataset[[i for i, one in enumerate(USERS) if one == user]]
        loss = F.cross_entropy(model(x), y, reduction=reduction)
        loss = loss + penalty * model.head.weight.square().sum()
        grads = torch.autograd.grad(loss, model.parameters())
        groups = layers if clipping == "per_layer" else [""] * len(layers)
        squares = collections.Counter()
        for group, grad in zip(groups, grads, strict=True):
            squares[group] += grad.square().sum().item()
        bound = BOUND / len(squares) ** 0.5
        factors = [min(1, bound / squares[group] ** 0.5) for group in groups]
        total += torch.cat([c * grad.flatten() for c, grad in zip(factors, grads, strict=True)])
    return total


def scalar(model, optimizer, x, y, reduction="mean", penalty=0.0):
    loss = F.cross_entropy(model(x), y, reduction=reduction)
    (loss + penalty * model.head.weight.square().sum() if penalty else loss).backward()


def vector(model, optimizer, x, y, **_):
    optimizer.clipper.backward(F.cross_entropy(model(x), y, reduction="none"))


def stepped(backward, users=USERS, limit=None, pad=False, **options):
    """The clipped sum of one noiseless step on all of these users."""
    (dataset, ids), model = data(users), network()
    start = weights(model)
    _, model, optimizer, loader = make_private(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        loader=DataLoader(dataset, batch_size=1),
        sample_rate=1.0,
        privacy_unit=ids,
        **{"noise_multiplier": 0.0, "max_grad_norm": BOUND} | options,
    )
    if limit is not None:
        loader = fastdp.BatchMemoryManager(
            data_loader=loader, max_physical_batch_size=limit, optimizer=optimizer, pad=pad
        ).__enter__()
    for x, y in loader:
        assert len(x) <= (limit or len(USERS))
        optimizer.zero_grad()
        backward(model, optimizer, x, y)
        optimizer.step()
    return start - weights(model)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("backward", [scalar, vector])
@pytest.mark.parametrize(
    ("limit", "pad"), [(None, False), (8, False), (8, True), (3, False), (3, True), (1, False)]
)
@pytest.mark.parametrize(
    "options", [{}, {"schedule": "two_pass"}, {"clipping": "per_layer"}, {"loss_scale": 64.0}]
)
def test_a_step_equals_the_loop_over_users(backward, limit, pad, options):
    expected = looped(clipping=options.get("clipping", "flat"))
    assert_close(stepped(backward, limit=limit, pad=pad, **options), expected)


@pytest.mark.parametrize("backward", [scalar, vector])
@pytest.mark.parametrize("limit", [None, 3])
def test_a_summed_loss_adds_a_users_records_up(backward, limit):
    summing = functools.partial(backward, reduction="sum")
    assert_close(stepped(summing, limit=limit, loss_reduction="sum"), looped("sum"))
    assert (looped("sum") - looped()).norm() > 0.1


@pytest.mark.parametrize(("limit", "pad"), [(None, False), (3, False), (3, True), (1, False)])
def test_a_term_of_parameters_counts_once_for_each_user(limit, pad):
    penalised = functools.partial(scalar, penalty=0.05)
    assert_close(stepped(penalised, limit=limit, pad=pad), looped(penalty=0.05))


@pytest.mark.parametrize("limit", [None, 3])
@pytest.mark.parametrize("user", "abf")
def test_removing_a_user_moves_the_sum_by_the_bound_at_most(limit, user):
    options = {"limit": limit, "max_grad_norm": 1e-3}
    moved = stepped(scalar, **options) - stepped(scalar, set(USERS) - {user}, **options)
    assert 0.999e-3 < moved.norm() <= 1e-3 * (1 + 1e-9)


@pytest.mark.parametrize("limit", [None, 3])
def test_a_user_with_one_broken_record_adds_nothing(limit):
    broken = data()[0][USERS.index("b")][0]

    def spoiled(model, optimizer, x, y):
        vector(model, optimizer, x.masked_fill(x == broken, torch.nan), y)

    assert_close(stepped(spoiled, limit=limit), stepped(vector, set(USERS) - {"b"}))


def test_a_masked_record_is_left_out_of_its_user():
    hidden = data()[0][USERS.index("a")][0]

    def masking(model, optimizer, x, y):
        losses = F.cross_entropy(model(x), y, reduction="none")
        optimizer.clipper.backward(losses, keep=(x != hidden).flatten(1).any(1))

    assert_close(stepped(masking), stepped(vector, set(USERS) - {"a"}))


def test_an_adaptive_bound_counts_each_user_once():
    bounds = []

    def noting(model, optimizer, x, y):
        vector(model, optimizer, x, y)
        bounds.append(optimizer)

    options = {"clipping": "adaptive", "unclipped_num_std": 1e-9, "expected_batch_size": 6}
    options["target_unclipped_quantile"] = 0.8
    for limit in (None, 2):
        stepped(noting, limit=limit, **options)
    assert bounds[0].max_grad_norm == pytest.approx(bounds[-1].max_grad_norm)
    assert bounds[0].max_grad_norm != BOUND


@pytest.mark.filterwarnings("ignore:No optimizer accounts")
def test_users_are_drawn_whole_and_independently_at_the_rate():
    loader = fastdp.PoissonLoader(range(18), sample_rate=0.3, steps=2000, privacy_unit=USERS)
    counts = [collections.Counter(USERS[i] for i in batch) for batch in loader]
    assert all(count == USERS.count(user) for one in counts for user, count in one.items())
    drawn = torch.tensor([[float(user in one) for user in "abcdef"] for one in counts])
    assert (drawn.mean(0) - 0.3).abs().max() < 0.05
    assert (drawn.T.corrcoef() - torch.eye(6)).abs().max() < 0.1


@pytest.mark.filterwarnings("ignore:No optimizer accounts")
def test_the_cap_takes_a_new_choice_of_records_each_time():
    options = {"privacy_unit": USERS, "max_records_per_unit": 2}
    batches = list(fastdp.PoissonLoader(range(18), sample_rate=1.0, steps=200, **options))
    assert {len(set(batch.tolist())) for batch in batches} == {1 + 2 + 2 + 2 + 1 + 2}
    assert set(torch.cat(batches).tolist()) == set(range(18))


def test_the_batch_size_counts_users():
    dataset, ids = data()
    engine, _, optimizer, loader = make_private(
        model=network(), loader=DataLoader(dataset, batch_size=2), privacy_unit=ids
    )
    assert (loader.sample_rate, len(loader), optimizer.expected_batch_size) == (1 / 3, 3, 2)
    with pytest.warns(UserWarning, match="δ=0.2 is not small"):
        engine.get_epsilon(0.2)


def test_a_target_is_met_for_users():
    (dataset, ids), model, engine = data(), network(), fastdp.PrivacyEngine(accountant="rdp")
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters()),
        data_loader=DataLoader(dataset, batch_size=2),
        privacy_unit=iter(ids),
        **{"target_epsilon": 3.0, "target_delta": 1e-5, "epochs": 2, "max_grad_norm": 1.0},
    )
    for x, y in (batch for _ in range(2) for batch in loader):
        optimizer.zero_grad()
        scalar(model, optimizer, x, y)
        optimizer.step()
    assert 2.98 < engine.get_epsilon(1e-5) <= 3 and len(engine.accountant) == 6


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda ids: "user"])
def test_ids_may_be_a_column_or_any_sequence(form):
    ids = [7, 3, 7, 7, 3, 9]
    records = [{"user": torch.tensor(user), "number": i} for i, user in enumerate(ids)]
    loader = fastdp.PoissonLoader(records, sample_rate=1.0, privacy_unit=form(ids))
    with pytest.warns(UserWarning, match="No optimizer accounts this loader"):
        assert next(iter(loader))["number"].tolist() == [0, 2, 3, 1, 4, 5]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"privacy_unit": "patient"}, ValueError, r"'patient', but record 0 has only \['user'\]"),
        ({"privacy_unit": ["a", None, "b"]}, ValueError, "Record 1 has no id"),
        ({"privacy_unit": ["a", "b", " "]}, ValueError, "Record 2 has no id"),
        ({"privacy_unit": np.array([np.nan, 1, 2])}, ValueError, "Record 0 has no id"),
        ({"privacy_unit": [7, "7", 8]}, TypeError, "several types"),
        ({"privacy_unit": [[1], [2], [3]]}, TypeError, "record 0 is a list"),
        ({"privacy_unit": [1, 2]}, ValueError, "2 ids for 3 records"),
        ({"privacy_unit": {1, 2, 3}}, TypeError, "not set"),
        ({"privacy_unit": "user", "max_records_per_unit": 0}, ValueError, "at least 1"),
        ({"max_records_per_unit": 2}, ValueError, "needs a privacy_unit"),
    ],
)
def test_bad_units(options, error, message):
    with pytest.raises(error, match=message):
        fastdp.PoissonLoader([{"user": 1}] * 3, sample_rate=0.5, **options)


def longest_first(batch):
    order = torch.tensor([len(one) for one in batch]).argsort(descending=True)
    return pad_sequence(batch, batch_first=True)[order], order


def loader_of_texts(collate):
    texts = [torch.ones(n) for n in (1, 3, 2)]
    return fastdp.PoissonLoader(texts, sample_rate=1, privacy_unit=[0, 0, 1], collate_fn=collate)


@pytest.mark.parametrize(
    "collate",
    [
        longest_first,
        lambda batch: {"x": longest_first(batch)[0] + torch.rand(()) + np.random.rand()},
        lambda batch: sorted(map(str, batch)),
        lambda batch: pack_sequence(sorted(batch, key=len, reverse=True)),
    ],
)
def test_a_collate_function_that_sorts_is_refused(collate):
    with pytest.raises(fastdp.FastDPError, match="reorders the records"):
        loader_of_texts(collate)


@pytest.mark.parametrize(
    "collate",
    [
        lambda batch: (pad_sequence(batch), max(map(len, batch)), torch.cat(batch).sum()),
        lambda batch: pack_sequence(batch, enforce_sorted=False),
    ],
)
def test_a_collate_function_that_keeps_the_order_is_not(collate):
    assert len(loader_of_texts(collate)) == 1


def test_a_backward_on_a_part_of_the_batch_is_refused():
    def in_halves(model, optimizer, x, y):
        vector(model, optimizer, x[:4], y[:4])

    with pytest.raises(fastdp.FastDPError, match="4 of the batch's 18 records"):
        stepped(in_halves)


def test_batches_that_were_read_ahead_are_refused():
    dataset, ids = data()
    loader = fastdp.PoissonLoader(dataset, sample_rate=1.0, steps=2, privacy_unit=ids)
    _, model, optimizer, loader = make_private(None, network(), loader, expected_batch_size=6)
    with pytest.raises(fastdp.FastDPError, match="none skipped or read ahead"):
        scalar(model, optimizer, *list(loader)[1])


def test_steps_for_records_and_for_users_are_not_added_up():
    (dataset, ids), engine = data(), fastdp.PrivacyEngine()
    engine.accountant.load_state_dict({"version": 1, "runs": {"old": [(1.0, 0.5, 2)]}})
    with pytest.raises(fastdp.FastDPError, match="so far protect one record, and these"):
        stepped(scalar, engine=engine)
    with pytest.raises(ValueError, match="needs poisson_sampling=True"):
        make_private(loader=DataLoader(dataset), privacy_unit=ids, poisson_sampling=False)


@pytest.mark.parametrize("seed", range(20))
def test_physical_batches_fit_and_split_only_what_cannot(seed):
    generator = np.random.default_rng(seed)
    bounds = tuple(np.cumsum([0, *generator.integers(1, 9, seed % 7)]).tolist())
    draw, limit = Draw(list(range(bounds[-1])), bounds), 5
    ends = draw.within(limit)
    assert ends[-1] == bounds[-1] and all(0 < b - a <= limit for a, b in spans(ends) if seed % 7)
    for start, stop in spans(ends):
        if start not in bounds or stop not in bounds:
            assert any(a <= start and stop <= b and b - a > limit for a, b in spans(bounds[1:]))
    assert len(draw.in_parts(3)) == 3 and set(draw.in_parts(3)) <= set(bounds)


def test_a_loop_that_stops_at_the_length_takes_every_step():
    dataset, ids = data()
    loader = fastdp.PoissonLoader(dataset, sample_rate=0.6, steps=30, privacy_unit=ids)
    engine, model, optimizer, loader = make_private(None, network(), loader, expected_batch_size=3)
    manager = fastdp.BatchMemoryManager
    with manager(data_loader=loader, max_physical_batch_size=3, optimizer=optimizer) as batches:
        for _, (x, y) in zip(range(len(batches)), batches, strict=False):
            optimizer.zero_grad()
            vector(model, optimizer, x, y)
            optimizer.step()
    assert len(engine.accountant) == 30
