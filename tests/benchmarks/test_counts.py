import importlib
import json
from pathlib import Path

import pytest
import torch
from torch import nn

from fastdp import ops
from fastdp.diagnostics.calls import using
from fastdp.kernels.triton import configs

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
    assert status == 0 and len(models) == 11
    assert "A count, not a measurement" in capsys.readouterr().out


def test_a_model_over_the_target_fails(counts, monkeypatch, capsys):
    half_empty = counts.Shaped(lambda: nn.Linear(8, 8), (4, 20, 8))
    monkeypatch.setitem(counts.MODELS, "narrow", half_empty)
    assert counts.main(["--models", "narrow"]) == 1
    assert "Over the target" in capsys.readouterr().out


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
    tile = configs.gram_tiles(1000, half=precision == "bf16", conv=False).height
    with using(precision) as dtype, counts.tallying() as tally:
        rows = torch.empty(5, 2 * tile + 1, 256, dtype=dtype, device="meta")
        ops.linear_ghost_norms(rows, rows)
    assert tally.flops == 2 * 5 * 6 * tile**2 * 512 * products
    assert tally.launches == 2 and tally.bytes >= 2 * rows.nbytes


@pytest.mark.parametrize(("T", "products"), [(256, 1), (1, 2)])
def test_a_sum_of_whole_tiles_counts_as_its_gemm(counts, T, products):
    with counts.tallying() as tally:
        rows = torch.empty(512, T, 256, dtype=torch.bfloat16, device="meta")
        ops.linear_clipped_sum(rows, rows, torch.empty(512, device="meta"))
    assert tally.flops == 2 * 512 * T * 256**2 * products
