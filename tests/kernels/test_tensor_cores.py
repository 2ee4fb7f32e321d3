"""The PyTorch path for 16-bit operands on a GPU, which multiplies on tensor cores."""

from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import fastdp
from fastdp._cli import check
from fastdp.kernels import alignment, reference, tensor_cores
from fastdp.losses import causal_lm_loss, fused_cross_entropy
from tests import truncation
from tests.truth import Lambda

PRODUCTS = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "mv", "addmv", "dot"}


@pytest.fixture(autouse=True)
def _tensor_cores(monkeypatch):
    truncation.use_tensor_cores(monkeypatch, "torch", "H100")


class Ops(TorchDispatchMode):
    """Notes the name of each op with the dtype of its first operand, also inside fastdp's."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs or {})
        if args and torch.is_tensor(args[0]):
            self.seen.add((func.overloadpacket.__name__, args[0].dtype))
        return func(*args, **kwargs or {})


@pytest.fixture
def ops(monkeypatch):
    """What the kernels call."""
    run, mode = fastdp.ops.backends.run, Ops()

    def watched(*args):
        with mode:
            return run(*args)

    monkeypatch.setattr(fastdp.ops.backends, "run", watched)
    return mode.seen


@pytest.mark.slow
@pytest.mark.parametrize("kernel", reference.KERNELS)
def test_every_kernel_matches_float64(kernel, device):
    outcomes = check.outcomes(kernel, torch.device(device), ["torch"], ["bf16", "fp16"])
    assert outcomes and [outcome for outcome in outcomes if outcome.problem] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_bf16_parts_add_up_exactly(dtype):
    values = (torch.randn(1000) * 10.0 ** torch.randint(-3, 4, (1000,))).to(dtype)
    assert torch.equal(
        sum(part.double() for part in tensor_cores.bf16_parts(values)), values.double()
    )


@pytest.mark.parametrize("head", ["ghost", "keep", "stream", "fused"])
def test_a_tied_output_layer_takes_no_fp32_product(head, ops, device):
    model = Lambda(lambda m, ids: m.table(ids).tanh(), table=nn.Embedding(21, 8)).to(device)
    ids, weight = torch.randint(21, (3, 5), device=device), model.table.weight
    model.head = nn.Linear(8, 21, bias=False)
    model.head.weight = weight
    clipper = fastdp.Clipper(model, 0.1, routes=None if head == "fused" else head)
    with torch.autocast(device, torch.bfloat16):
        if head == "fused":
            losses = fused_cross_entropy(model(ids), weight, ids, shift=True)
        else:
            losses = causal_lm_loss(model.head(model(ids)), ids)
    clipper.backward(losses)
    assert ("index_add_", torch.float32) in ops and weight.grad.norm() > 0.05
    assert {dtype for name, dtype in ops if name in PRODUCTS} <= {torch.bfloat16}


@pytest.mark.parametrize("groups", [1, 2])
def test_no_library_chooses_how_a_convolution_is_summed(groups, ops, device):
    x, g = torch.randn(2, 3, 4, 9, 9, device=device).bfloat16()
    geometry = (3, 3), (1, 1), (1, 1), (1, 1), groups
    total = fastdp.ops.conv_clipped_sum(x, g, torch.rand(3, device=device), *geometry)
    assert total.dtype == torch.float32 and ops
    assert not any("conv" in name for name, _ in ops)


def test_an_odd_width_is_padded_once(monkeypatch, device):
    pad, padded = alignment.zero_padded, []
    monkeypatch.setattr(
        alignment, "zero_padded", lambda x, axis=-1: padded.append(x.shape) or pad(x, axis)
    )
    for route in ("ghost", "keep"):
        layer, x = nn.Linear(16, 21).to(device), torch.randn(3, 4, 16, device=device)
        clipper = fastdp.Clipper(layer, 1.0, routes=route)
        for _ in range(2):
            padded.clear()
            with torch.autocast(device, torch.bfloat16):
                output = layer(x.requires_grad_())
            clipper.backward(output.float().square().sum((1, 2)))
        assert padded == [(3, 4, 21), (21, 16)]


def test_a_device_without_fp32_results_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    has_cores = tensor_cores._has_bf16_cores.__wrapped__
    assert has_cores(torch.device("meta"))
    monkeypatch.setattr(torch, "mm", mock.Mock(side_effect=NotImplementedError))
    assert not has_cores(torch.device("meta"))


def test_rows_count_as_aligned_only_if_their_padding_can_be_read():
    memory = torch.empty(3 * 16, dtype=torch.bfloat16)
    assert alignment.is_aligned(memory.view(3, 16)[:, :13])
    assert not alignment.is_aligned(memory[:45].clone().as_strided((3, 13), (16, 1)))
    assert not alignment.is_aligned(memory.view(4, 12))
    assert not alignment.is_aligned(memory[4:44].view(5, 8))
    assert not alignment.is_aligned(memory[:8].expand(3, 8))
