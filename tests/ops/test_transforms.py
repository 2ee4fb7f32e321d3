"""Under `torch.func` and forward mode, an op's derivative is right or refused."""

import pytest
import torch
from torch.autograd import forward_ad

from fastdp import ops

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.script", "ignore:There is a performance"
)
A, G, FACTORS = (torch.rand(shape, dtype=torch.float64) for shape in ((2, 3, 4), (2, 3, 5), 2))
OPS = {
    "sum": (
        lambda a: ops.linear_clipped_sum(a, G, FACTORS),
        lambda a: (FACTORS.view(2, 1, 1) * G.mT @ a).sum(0),
    ),
    "norms": (
        lambda a: ops.linear_ghost_norms(a, output_grads=G),
        lambda a: (G.mT @ a).square().sum((1, 2)),
    ),
    "several results": (lambda a: ops.linear_sample_grads(a, G)[0], lambda a: G.mT @ a),
    "lists": (
        lambda a: ops.kept_clipped_sums([G, a], FACTORS)[1],
        lambda a: torch.tensordot(FACTORS, a, 1),
    ),
    "geometry": (
        lambda a: ops.conv_clipped_sum(a.mT, G.mT, FACTORS, [1], [1], [0], [1], 1)[..., 0],
        lambda a: (FACTORS.view(2, 1, 1) * G.mT @ a).sum(0),
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_reverse_mode(name):
    found, expected = (torch.func.grad(lambda a, f=f: f(a).sin().sum())(A) for f in OPS[name])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.func.jacrev(f)(A) for f in OPS[name]))


@pytest.mark.parametrize("name", OPS)
def test_forward_mode_is_refused(name):
    with pytest.raises(NotImplementedError):
        torch.func.jvp(OPS[name][0], (A,), (A,))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        OPS[name][0](forward_ad.make_dual(A, A))


def test_forward_mode_is_refused_under_torch_ops_too():
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda a: torch.ops.fastdp.linear_ghost_norms(a, G), (A,), (A,))
