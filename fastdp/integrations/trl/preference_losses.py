"""The losses of `trl.DPOConfig.loss_type`, for each pair. TRL's manual names the paper of each."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus


class Pairs(NamedTuple):
    """Each tensor is `[2,B]`, with the chosen completions first."""

    mean_log_probs: Tensor  # Over the tokens.
    log_ratios: Tensor  # To the reference model.
    scores: Tensor  # The f-divergence's derivative at those ratios.
    lengths: Tensor
    config: Any

    @property
    def margin(self) -> Tensor:
        return self.config.beta * (self.scores[0] - self.scores[1])

    @property
    def margin_per_token(self) -> Tensor:
        scores = self.scores / self.lengths.clamp(min=1)
        return scores[0] - scores[1]

    @property
    def rewards(self) -> Tensor:
        return self.config.beta * self.log_ratios


def _alpha_scores(log_ratios: Tensor, config: Any) -> Tensor:
    power = config.f_alpha_divergence_coef - 1
    return log_ratios if abs(power) < 1e-6 else (power * log_ratios).clamp(max=80).expm1() / power


SCORES: dict[str, Callable[[Tensor, Any], Tensor]] = {
    "reverse_kl": lambda log_ratios, _: log_ratios,
    "forward_kl": lambda log_ratios, _: -(-log_ratios).expm1(),
    "js_divergence": lambda log_ratios, _: math.log(2) - softplus(-log_ratios),
    "alpha_divergence": _alpha_scores,
}


def _exo(pairs: Pairs) -> Tensor:
    """The KL divergence of the model's preference from the smoothed label."""
    flip, margin = pairs.config.label_smoothing, pairs.margin
    for_chosen = margin.sigmoid() * (softplus(-margin) + math.log1p(-flip))
    return -for_chosen - (-margin).sigmoid() * (softplus(margin) + math.log(flip))


def _robust(pairs: Pairs) -> Tensor:
    flip, margin = pairs.config.label_smoothing, pairs.margin
    return ((1 - flip) * softplus(-margin) - flip * softplus(margin)) / (1 - 2 * flip)


def _discopop(pairs: Pairs) -> Tensor:
    margin = pairs.margin
    return softplus(-margin).lerp((-margin).exp(), (margin / pairs.config.discopop_tau).sigmoid())


def _udpo(pairs: Pairs) -> Tensor:
    flip, margin = pairs.config.label_smoothing, pairs.margin
    odds = flip / (1 - flip)
    flipped = (math.log(odds) if odds else -math.inf) - softplus(margin)
    return (odds**0.5 + 1) / (odds**0.5 - 1) * torch.logaddexp(-softplus(-margin), flipped)


def _sppo(pairs: Pairs) -> Tensor:
    target, (chosen, rejected) = 0.5 / pairs.config.beta, pairs.log_ratios
    return (chosen - target).square() + (rejected + target).square()


# TRL's "aot" and "aot_unpaired" sort the whole batch, so no pair has a loss of its own.
LOSSES: dict[str, Callable[[Pairs], Tensor]] = {
    "sigmoid": lambda p: softplus(-p.margin),
    "sigmoid_norm": lambda p: softplus(-p.config.beta * p.margin_per_token),
    "hinge": lambda p: (1 - p.margin).relu(),
    "ipo": lambda p: (p.margin_per_token - 0.5 / p.config.beta).square(),
    "exo_pair": _exo,
    "robust": _robust,
    "discopop": _discopop,
    "udpo": _udpo,
    "sppo_hard": _sppo,
    "nca_pair": lambda p: softplus(-p.rewards[0]) + softplus(p.rewards).mean(0),
    "bco_pair": lambda p: softplus(-p.rewards[0]) + softplus(p.rewards[1]),
    "apo_zero": lambda p: (-p.rewards[0]).sigmoid() + p.rewards[1].sigmoid(),
    "apo_down": lambda p: p.rewards[0].sigmoid() + (p.rewards[1] - p.rewards[0]).sigmoid(),
    "sft": lambda p: -p.mean_log_probs[0],
}
