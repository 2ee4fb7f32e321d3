import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fastdp.losses import causal_lm_loss, token_cross_entropy
from tests.truth import assert_matches_loop

BOTH = pytest.mark.parametrize("loss", [token_cross_entropy, causal_lm_loss])


@BOTH
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(("ignored", "smoothing"), [(-100, 0.0), (0, 0.1)])
@pytest.mark.parametrize("shape", [(4, 5), (4, 2, 5)])
def test_each_sample_gets_the_stock_loss_of_itself_alone(
    loss, reduction, ignored, smoothing, shape
):
    logits = torch.randn(*shape, 7, dtype=torch.float64, requires_grad=True)
    labels = torch.randint(1, 7, shape)
    labels[1, ..., 3:] = labels[2, ..., :2] = ignored
    options = {"ignore_index": ignored, "reduction": reduction, "label_smoothing": smoothing}
    found = loss(logits, labels, **options)
    x, y = (logits[..., :-1, :], labels[..., 1:]) if loss is causal_lm_loss else (logits, labels)
    expected = torch.stack(
        [F.cross_entropy(x[i].flatten(0, -2), y[i].flatten(), **options) for i in range(4)]
    )
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), logits) for z in (found, expected)))


@BOTH
def test_a_sample_without_valid_tokens_has_no_loss_and_no_gradient(loss):
    logits, labels = torch.randn(2, 3, 5, requires_grad=True), torch.randint(5, (2, 3))
    labels[0] = -100
    losses = loss(logits, labels, label_smoothing=0.1)
    losses.sum().backward()
    assert losses[0] == 0 and not logits.grad[0].any() and logits.grad[1].any()


@BOTH
@pytest.mark.parametrize("shape", [(0, 3), (2, 0), (0, 0)])
def test_empty_batches(loss, shape):
    losses = loss(torch.randn(*shape, 5, requires_grad=True), torch.zeros(shape, dtype=torch.int32))
    assert losses.requires_grad and torch.equal(losses, torch.zeros(shape[0]))


@BOTH
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_logits_are_computed_in_float32(loss, dtype):
    logits, labels = torch.randn(2, 3, 50).to(dtype), torch.randint(50, (2, 3))
    torch.testing.assert_close(loss(logits, labels), loss(logits.double(), labels).float())


def test_the_shift_does_not_copy_the_logits():
    logits = torch.randn(2, 3, 5, requires_grad=True)
    node, kinds = causal_lm_loss(logits, torch.randint(5, (2, 3))).grad_fn, []
    while node.next_functions:
        kinds.append(node.name())
        node = node.next_functions[0][0]
    assert kinds[-2:] == ["LogSoftmaxBackward0", "ViewBackward0"]


def test_clipping_matches_the_loop():
    labels = torch.randint(7, (4, 4))
    ids = labels.clone()
    labels[0, 2:] = labels[1] = -100
    model = nn.Sequential(nn.Embedding(7, 3), nn.Linear(3, 7))
    assert_matches_loop(model, [ids, labels], lambda m, x, y: causal_lm_loss(m(x), y))


@BOTH
def test_bad_arguments(loss):
    logits, labels = torch.randn(2, 3, 5), torch.randint(5, (2, 3))
    with pytest.raises(ValueError, match=r"\[2, 5, 3\] and \[2, 3\]"):
        loss(logits.mT, labels)
    with pytest.raises(TypeError, match="integers"):
        loss(logits, labels.float())
    with pytest.raises(TypeError, match="logits must be a tensor"):
        loss({"logits": logits}, labels)
    with pytest.raises(ValueError, match="reduction"):
        loss(logits, labels, reduction="none")
    with pytest.raises(ValueError, match="label_smoothing"):
        loss(logits, labels, label_smoothing=-0.1)
