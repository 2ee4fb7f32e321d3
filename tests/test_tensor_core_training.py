"""Real models train privately under bf16 autocast on the Triton kernels, and follow the loop.

Triton's interpreter takes two steps. A GPU takes enough of them for the loss to fall.
"""

import copy
import importlib
from pydoc_data.topics import topics

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fastdp
from fastdp.losses import causal_lm_loss, fused_cross_entropy
from fastdp.ops import backends
from tests.truth import flat_grad, loop, routes_of

pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning"),
]
NOISE_MULTIPLIER = 0.05
SHARED_KERNELS = {
    "grams.ghost_terms",
    "horner.clipped_sums",
    "kept.piece_squares",
    "kept.weighted_sums",
    "factors.clip_factors",
}


@pytest.fixture
def launched(monkeypatch):
    """Pins the backend, and collects the names of the device functions that start."""
    launch, names = importlib.import_module("fastdp.kernels.triton.launch"), set()
    find = launch.device_function
    monkeypatch.setattr(launch, "device_function", lambda name: names.add(name) or find(name))
    monkeypatch.setenv("FASTDP_BACKEND", "triton")
    monkeypatch.setattr(backends, "last_used", {})
    return names


def weights(model):
    return torch.cat([p.detach().double().flatten().cpu() for p in model.parameters()])


def loop_step(model, optimizer, batch, losses_fn, bound, step):
    """DP-SGD one sample at a time in float64, with the same noise. Returns the norms."""
    each = loop(model, batch, losses_fn)
    sums = [torch.tensordot(each.factors(bound), grads, 1) for grads in each.grads.values()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FASTDP_BACKEND", "torch")
        fastdp.ops.add_noise_(sums, NOISE_MULTIPLIER * bound, len(batch[0]), seed=1, step=step)
    for parameter, total in zip(model.parameters(), sums, strict=True):
        parameter.grad = total
    optimizer.step()
    return each.norms


def train_beside_the_loop(model, data, losses_fn, device, lr, B, private_losses_fn=None):
    """Returns the clipper. The bound is the first batch's median norm."""
    steps = 2 if device == "cpu" else 30
    truth, start = copy.deepcopy(model).double(), weights(model)
    batches = [[x[rows] for x in data] for rows in torch.randint(len(data[0]), (steps, B))]
    bound = loop(truth, batches[0], losses_fn).norms.quantile(0.5).item()
    clipper = fastdp.Clipper(model.to(device), bound)
    inner, plain = (torch.optim.SGD(one.parameters(), lr) for one in (model, truth))
    optimizer = fastdp.DPOptimizer(inner, clipper, NOISE_MULTIPLIER, B, seed=1)
    seen = [torch.cat(parts) for parts in zip(*batches, strict=True)]
    with torch.no_grad():
        before = losses_fn(model, *(x.to(device) for x in seen)).mean()
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            losses = (private_losses_fn or losses_fn)(model, *(x.to(device) for x in batch))
        clipper.backward(losses)
        optimizer.step()
        norms = loop_step(truth, plain, batch, losses_fn, bound, step)
        if step == 0:
            # Later steps start from weights that differ.
            torch.testing.assert_close(clipper.norms.double().cpu(), norms, rtol=0.02, atol=0)
            assert (flat_grad(model) - flat_grad(truth)).norm() < 0.02 * flat_grad(truth).norm()
    drift = (weights(model) - weights(truth)).norm() / (weights(truth) - start).norm()
    assert drift < 0.02
    with torch.no_grad():
        assert losses_fn(model, *(x.to(device) for x in seen)).mean() < before
    return clipper


def test_a_cnn_on_digits(device, launched):
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.GELU()),
        *(nn.Conv2d(8, 16, 1), nn.GELU(), nn.Conv2d(16, 16, 3, 2, 1), nn.GELU()),
        *(nn.Conv2d(16, 32, 3, 2, 1), nn.GELU(), nn.Flatten(), nn.Linear(128, 10)),
    )

    def losses(model, images, labels):
        logits = model(images)
        return F.cross_entropy(logits.to(images.dtype), labels, reduction="none")

    data = images, torch.tensor(digits.target)
    clipper = train_beside_the_loop(model, data, losses, device, 0.3, 4 if device == "cpu" else 32)
    convolutions = [routes_of(clipper)[f"{layer}.weight"] for layer in (0, 3, 5, 7)]
    assert convolutions == ["keep", "keep", "keep", "ghost"]
    own = {"patches.copy_rows", "patches.kept_tiles", "normalization.whole_groups"}
    assert launched >= SHARED_KERNELS | own


@pytest.mark.parametrize(
    ("T", "head"), [(12, "ghost"), (90, "keep"), (12, "fused")], ids=["short", "long", "fused loss"]
)
def test_a_tied_gpt2_on_text(device, launched, T, head):
    hf = pytest.importorskip("transformers")
    # Python's own manual, byte by byte. The vocabulary is odd, as GPT-2's is.
    text = torch.tensor(list(" ".join(topics["execmodel"].split()).encode()))
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    tokens = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256}
    config = hf.GPT2Config(n_embd=32, n_layer=1, n_head=2, n_positions=T, **tokens, **dropout)
    model = hf.GPT2LMHeadModel(config)
    assert model.lm_head.weight is model.transformer.wte.weight

    def losses(model, ids):
        return causal_lm_loss(model(ids).logits, ids)

    def fused(model, ids):
        hidden = model.transformer(ids).last_hidden_state
        return fused_cross_entropy(hidden, model.lm_head.weight, ids, shift=True)

    data, B = [text.unfold(0, T, T)], 2 if device == "cpu" else 8
    private = fused if head == "fused" else losses
    clipper = train_beside_the_loop(model, data, losses, device, 0.05, B, private)
    route = "keep" if head == "keep" else "ghost"
    assert routes_of(clipper)["transformer.wte.weight"] == route
    assert routes_of(clipper)["transformer.h.0.mlp.c_fc.weight"] == route
    if route == "keep":
        assert "linear_kept_grads" in backends.last_used and "embedding.run_into_kept" in launched
    else:
        assert launched >= SHARED_KERNELS
