"""Stock models as one compiled graph, for batches of any size."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fastdp
from tests.models.zoo import ZOO
from tests.nn.test_interception import FAST, sequences, with_parameters
from tests.truth import assert_sums, loop, wavy_losses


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
        clipper.backward(case.losses(compiled, *inputs))
        assert_sums(model, truth, truth.middle_bound)
    assert counter.frame_count == 1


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
