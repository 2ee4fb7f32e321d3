import torch
from torch import nn

from tests.truth import Lambda, randomised


def close(found, expected, rtol=1e-9, atol=1e-12, **options):
    torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, check_dtype=False, **options)


def tied_and_derived():
    """On ids `[B,T]`: a tied table, a weight norm, a loose gain, and layers that do not train."""

    def forward(m, ids):
        return m.head(m.frozen(m.mix(m.table(ids)).tanh() * (1 + m.gain)))

    model = Lambda(
        forward,
        table=nn.Embedding(11, 7),
        mix=nn.utils.parametrizations.weight_norm(nn.Linear(7, 7)),
        gain=nn.Parameter(torch.zeros(7)),
        frozen=nn.Linear(7, 7).requires_grad_(False),
        unused=nn.Linear(2, 2),
        head=nn.Linear(7, 11),
    )
    model.head.weight = model.table.weight
    return randomised(model)
