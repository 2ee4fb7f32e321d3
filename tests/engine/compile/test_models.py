"""Stock models as one compiled graph, for batches of any size."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import fastdp
from tests.engine.interception.test_functions import FAST, sequences, with_parameters
from tests.engine.rows.oracle import layouts_of, passes_of
from tests.models.zoo import ZOO
from tests.truth import Lambda, assert_sums, loop, mlp, wavy_losses

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_one_graph_serves_every_batch_size(name):
    case, counter = ZOO[name], CompileCounterWithBackend("aot_eager")
    model = case.build()
    clipper = fastdp.Clipper(model, 1.0)
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for samples in (4, 3, 6):
        inputs = case.inputs(samples, 4)
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        truth = loop(model, inputs, case.losses)
        clipper.max_grad_norm = truth.middle_bound
        model.zero_grad()
        losses, passes = case.losses(compiled, *inputs), []
        losses.register_hook(passes.append)
        clipper.backward(losses)
        assert_sums(model, truth, truth.middle_bound)
    assert counter.frame_count == 1
    assert len(passes) == 1


def test_loose_parameters():
    def forward(m, h):
        h = FAST["class token"](m, FAST["RMSNorm by hand"](m, h) @ m.w)
        return (
            h * m.s.exp()
            + m.heads.view(1, 2, 4, 4).sigmoid().mul(h[:, None, :1]).sum((1, 2))[:, None]
        )

    model = with_parameters(forward)
    clipper, (x,) = fastdp.Clipper(model, 1.0), sequences(4, 4)
    clipper.backward(wavy_losses(torch.compile(model, fullgraph=True, backend="aot_eager"), x))
    assert_sums(model, loop(model, [x]), 1.0)
    assert torch._C._len_torch_function_stack() == 0


def compiled_clipper(model):
    return torch.compile(model, fullgraph=True, backend="aot_eager"), fastdp.Clipper(model, 1.0)


def test_a_lookup_that_is_scaled_in_place_in_a_batch_of_one():
    def forward(m, ids, x):
        tokens = m.table(ids)
        tokens *= 3
        return tokens + x

    model, inputs = (
        Lambda(forward, table=nn.Embedding(5, 4)),
        [torch.tensor([[1, 2]]), *sequences(1, 2)],
    )
    compiled, clipper = compiled_clipper(model)
    clipper.backward(wavy_losses(compiled, *inputs))
    assert_sums(model, loop(model, inputs), 1.0)


def test_a_write_through_a_view_of_a_weight_raises():
    def forward(m, x):
        positions = m.table(torch.arange(2))
        positions[0].mul_(3)
        return x + positions

    compiled, _ = compiled_clipper(Lambda(forward, table=nn.Embedding(5, 4)))
    with pytest.raises(RuntimeError, match="changed in place"):
        compiled(*sequences(3, 2))


def test_rows_that_were_in_order_by_chance_are_refused_once_they_are_not():
    def forward(m, x, keys):
        order = keys.argsort()
        return m.layer(x[order])[order.argsort()]

    compiled, clipper = compiled_clipper(Lambda(forward, layer=nn.Linear(4, 2)))
    clipper.backward(wavy_losses(compiled, *sequences(2, 3), torch.tensor([0.0, 1.0])))
    with pytest.raises(fastdp.FastDPError, match="batch-first"):
        clipper.backward(wavy_losses(compiled, *sequences(2, 3), torch.tensor([1.0, 0.0])))


def test_users_whose_records_become_unequal_are_refused():
    compiled, clipper = compiled_clipper(Lambda(lambda m, x: m.layer(x), layer=nn.Linear(4, 2)))

    def losses(users):
        each = wavy_losses(compiled, *sequences(4, 3))
        return torch.zeros(2).index_add(0, torch.tensor(users), each)

    clipper.backward(losses([0, 0, 1, 1]))
    with pytest.raises(fastdp.FastDPError, match="batch-first"):
        clipper.backward(losses([0, 0, 0, 1]))


def test_users_who_become_unequal_inside_the_compiled_graph_are_refused():
    def forward(m, x, users):
        return torch.zeros(2).index_add(0, users, m.layer(x).sin().sum((1, 2)))

    compiled, clipper = compiled_clipper(Lambda(forward, layer=nn.Linear(4, 2)))
    clipper.backward(compiled(*sequences(4, 3), torch.tensor([0, 0, 1, 1])))
    with pytest.raises(fastdp.FastDPError, match="batch-first"):
        clipper.backward(compiled(*sequences(4, 3), torch.tensor([0, 0, 0, 1])))


@pytest.mark.parametrize(("backend", "probes"), [("aot_eager", 1), ("eager", 3)])
def test_compiled_layouts_are_probed_once_for_each_graph(backend, probes):
    """The eager backend makes new classes of nodes in every call, so no two graphs are the same."""
    model = mlp(4, 5, 2)
    clipper, compiled = fastdp.Clipper(model, 1.0), torch.compile(model, backend=backend)
    for step in range(3):
        inputs = sequences(6, 3)
        model.zero_grad()
        assert (passes_of(clipper, wavy_losses(compiled, *inputs)) > 1) == (step < probes)
        assert_sums(model, loop(model, inputs), 1.0)
    assert set(layouts_of(clipper).values()) == {"assumed"}
