import importlib
import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

from fastdp import ops
from fastdp._cli.calls import using
from fastdp._engine.sites.cross_entropy import Head
from fastdp.kernels.triton import configs

pytestmark = pytest.mark.slow

pytest.importorskip("triton")


@pytest.fixture
def counts(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("counts")


def test_every_model_meets_the_target(counts, tmp_path, capsys):
    pytest.importorskip("torchvision")
    status = counts.main(["--json", str(tmp_path / "counts.json")])
    models = json.loads((tmp_path / "counts.json").read_text())["models"]
    for name, row in models.items():
        assert 1 <= row["ratios"]["flops"] <= 1.17, name
        assert row["ratios"]["bytes"] <= 1.35 and row["ratios"]["launches"] <= 1.3, name
    assert status == 0 and len(models) == 11
    assert "A count, not a measurement" in capsys.readouterr().out


def test_a_model_over_the_target_fails(counts, monkeypatch, capsys):
    tiny = counts.Shaped(lambda: nn.Linear(8, 8), (4, 20, 8))
    monkeypatch.setitem(counts.MODELS, "narrow", tiny)
    assert counts.main(["--models", "narrow"]) == 1
    assert re.search(r"narrow takes 1\.9\d+ times the launches, over 1\.3", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("gpt2-small-128", 124.4),
        ("gpt2-large-128", 774),
        ("vit-b16", 86.6),
        ("llama-1b-2048", 1236),
    ],
)
def test_stand_ins_have_the_size_of_the_real_models(counts, name, millions):
    with torch.device("meta"):
        model = counts.MODELS[name].build()
    assert sum(p.numel() for p in model.parameters()) / 1e6 == pytest.approx(millions, rel=1e-3)


def test_a_plain_step_counts_three_products_a_layer(counts):
    layers = counts.Shaped(lambda: nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 8)), (4, 5, 16))
    # The first layer's input needs no gradient.
    assert counts.count(layers)["non_private"]["flops"] == 2 * 20 * (2 * 16 * 32 + 3 * 32 * 8)


@pytest.mark.parametrize(("precision", "products"), [("bf16", 1), ("fp32", 1), ("tf32", 3)])
def test_a_ghost_norm_counts_a_triangle_of_whole_tiles(counts, precision, products):
    tile = 64 if precision == "bf16" else configs.gram_tiles(1000, conv=False).height
    with using(precision) as dtype, counts.tallying() as tally:
        rows = torch.empty(5, 2 * tile + 1, 256, dtype=dtype, device="meta")
        ops.linear_ghost_norms(rows, rows)
    assert tally.flops == 2 * 5 * 6 * tile**2 * 512 * products
    # The third would form the gradients of samples whose rows cancel.
    assert len(tally.launched) == 3 and tally.bytes >= 2 * rows.nbytes


@pytest.mark.parametrize(("T", "products"), [(256, 1), (1, 2)])
def test_a_sum_of_whole_tiles_counts_as_its_gemm(counts, T, products):
    with counts.tallying() as tally:
        rows = torch.empty(512, T, 256, dtype=torch.bfloat16, device="meta")
        ops.linear_clipped_sum(rows, rows, torch.empty(512, device="meta"))
    assert tally.flops == 2 * 512 * T * 256**2 * products


def test_a_list_op_counts_the_launches_that_torch_makes(counts):
    small, large = (torch.empty(size, device="meta") for size in (4, 2**16 * 321))
    for tensors, launches in (([small] * 64, 1), ([small] * 65, 2), ([large], 2)):
        with counts.tallying() as tally:
            torch._foreach_copy_(tensors, tensors)
        assert (tally.launches, tally.bytes) == (launches, 2 * sum(t.nbytes for t in tensors))


def test_a_fused_loss_cuts_a_gpt2_head_into_a_few_large_pieces(counts, monkeypatch):
    monkeypatch.setattr(torch, "autocast", mock.MagicMock())  # It refuses meta tensors.
    hidden = torch.empty(64, 1024, 768, dtype=torch.bfloat16, device="meta")
    labels = torch.empty(64, 1024, dtype=torch.int64, device="meta")
    head = Head(hidden, hidden.new_empty(50_257, 768), None, labels, labels.bool(), 0.0)
    with counts.tallying() as tally:
        rows = [len(piece.grads) * 1024 for piece in head.pieces(for_input=True)]
        head.accumulate(torch.empty(50_257, 768, device="meta"), torch.empty(64, device="meta"))
    assert min(rows) >= 4096 and tally.launches < 800
    # The logits twice, the input's gradient and the weight's: none is taken in parts or in fp32.
    assert tally.flops == pytest.approx(4 * 2 * hidden.numel() * 50_257, rel=0.01)
