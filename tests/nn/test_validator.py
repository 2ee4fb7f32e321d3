import pytest
import torch
from torch import nn

import fastdp
from fastdp import FastDPError, ModuleValidator
from tests.truth import assert_matches_loop, randomised


def cnn(norm):
    return nn.Sequential(nn.Conv2d(2, 48, 2), norm, nn.Tanh(), nn.Conv2d(48, 2, 2))


def test_validate_lists_every_refusal_by_name():
    model = nn.Sequential(nn.BatchNorm1d(3), nn.LSTM(3, 3), nn.Embedding(4, 3, max_norm=1))
    first, second = ModuleValidator.validate(model)
    assert "'0' (BatchNorm1d)" in str(first) and "'2' (Embedding)" in str(second)
    assert not ModuleValidator.is_valid(model)
    with pytest.raises(FastDPError, match=r"(?s)BatchNorm1d.*max_norm"):
        ModuleValidator.validate(model, strict=True)
    assert not ModuleValidator.is_valid(nn.LazyLinear(3))
    assert ModuleValidator.validate(nn.MultiheadAttention(4, 2).eval(), strict=True) == []


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, nn.SyncBatchNorm])
def test_the_fixed_copy_clips_exactly(kind):
    model = randomised(cnn(kind(48)))
    fixed = ModuleValidator.fix_and_validate(model)
    assert type(model[1]) is kind and fixed[0].weight is not model[0].weight
    assert type(fixed[1]) is nn.GroupNorm and fixed[1].num_groups == 16
    assert torch.equal(fixed[1].weight, model[1].weight)
    assert_matches_loop(fixed, [torch.randn(4, 2, 5, 5)])


def test_device_dtype_flags_sharing_and_hooks_are_kept():
    norm = nn.BatchNorm3d(8, eps=0.1, device="meta", dtype=torch.bfloat16)
    norm.weight.requires_grad_(False)
    norm.register_forward_hook(lambda module, args, output: "hooked")
    fixed = ModuleValidator.fix(nn.Sequential(norm, nn.Sequential(norm), norm).eval())
    new = fixed[0]
    assert type(new) is nn.GroupNorm and new is fixed[1][0] is fixed[2]
    assert (new.weight.device.type, new.weight.dtype, new.eps) == ("meta", torch.bfloat16, 0.1)
    assert (new.weight.requires_grad, new.bias.requires_grad, new.training) == (False, True, False)
    assert new(torch.empty(2, 8, 2, 2, 2, device="meta", dtype=torch.bfloat16)) == "hooked"


def test_only_a_frozen_batch_norm_in_eval_mode_stays():
    frozen = nn.BatchNorm2d(4).requires_grad_(False)
    assert type(ModuleValidator.fix(frozen)) is nn.GroupNorm
    assert type(ModuleValidator.fix(frozen.eval())) is nn.BatchNorm2d
    assert ModuleValidator.fix(nn.BatchNorm2d(4, affine=False).eval()).weight is None


def test_flat_features_are_not_normalised_away():
    x = torch.randn(5, 16)
    found = ModuleValidator.fix(nn.BatchNorm1d(16))(x)
    torch.testing.assert_close(found, nn.functional.layer_norm(x, [16]))


def test_options():
    model = cnn(nn.BatchNorm2d(48))
    assert ModuleValidator.fix(model, num_groups=3)[1].num_groups == 3
    assert type(ModuleValidator.fix(model, replace_bn_with_in=True)[1]) is nn.InstanceNorm2d
    with pytest.raises(ValueError, match=r"'1'.*48 channels"):
        ModuleValidator.fix(model, num_groups=5)
    with pytest.raises(ValueError, match="positive"):
        ModuleValidator.fix(model, num_groups=0)
    with pytest.raises(ValueError, match="exclude"):
        ModuleValidator.fix(model, num_groups=3, replace_bn_with_in=True)
    with pytest.raises(FastDPError, match="SyncBatchNorm"):
        ModuleValidator.fix(nn.SyncBatchNorm(4), replace_bn_with_in=True)
    with pytest.raises(FastDPError, match="no size"):
        ModuleValidator.fix(nn.LazyBatchNorm2d())
    with pytest.raises(TypeError, match="Module"):
        ModuleValidator.fix("model")


def test_a_subclass_keeps_its_activation():
    layers = pytest.importorskip("timm.layers")
    norm, x = randomised(layers.BatchNormAct2d(48, act_layer=nn.SiLU)), torch.randn(3, 48, 2, 2)
    state = torch.get_rng_state()
    fixed = ModuleValidator.fix_and_validate(norm)
    assert torch.equal(state, torch.get_rng_state())
    expected = nn.functional.silu(nn.functional.group_norm(x, 16, norm.weight, norm.bias))
    torch.testing.assert_close(fixed(x), expected)


@pytest.mark.parametrize("extra", [torch.relu, nn.functional.dropout])
def test_a_subclass_that_would_lose_something_is_refused(extra):
    class Fused(nn.BatchNorm2d):
        def forward(self, x):
            return extra(super().forward(x)) if self.training else super().forward(x)

    with pytest.raises(FastDPError, match=r"'1' \(Fused\)"):
        ModuleValidator.fix(cnn(Fused(48)))


def test_what_writes_data_into_the_model_is_switched_off():
    table = nn.Embedding(9, 4, max_norm=1, scale_grad_by_freq=True)
    model = nn.Sequential(table, nn.InstanceNorm1d(3, affine=True, track_running_stats=True))
    fixed, ids = ModuleValidator.fix_and_validate(model), torch.randint(9, (4, 3))
    torch.testing.assert_close(fixed(ids), model(ids))
    assert not list(fixed.buffers())
    assert_matches_loop(fixed, [ids])


def test_supported_modules_and_the_original_clipper_stay():
    model = nn.ModuleList([nn.LSTM(2, 2), nn.MultiheadAttention(2, 1), nn.Linear(2, 2)])
    fixed = ModuleValidator.fix(model)
    assert [type(part) for part in fixed] == [type(part) for part in model]
    clipper = fastdp.Clipper(model[2], 1.0)
    ModuleValidator.fix(model)[2](torch.randn(3, 2)).sum().backward()
    clipper.backward(model[2](torch.randn(3, 2)).sum(1))
    assert clipper.norms.shape == (3,)


def test_what_cannot_be_fixed_is_raised():
    with pytest.raises(FastDPError, match="observer"):
        ModuleValidator.fix_and_validate(torch.ao.quantization.FakeQuantize())


def test_learned_statistics_are_lost_with_a_warning_or_frozen():
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), nn.Conv2d(4, 2, 1))
    x = 3 + torch.randn(5, 2, 4, 4)
    model(x)
    with pytest.warns(UserWarning, match="freeze_statistics=True"):
        ModuleValidator.fix(model)
    frozen = ModuleValidator.fix_and_validate(model, freeze_statistics=True).train()
    torch.testing.assert_close(frozen(x), model.eval()(x))
    assert_matches_loop(frozen, [x])
    assert frozen[1].weight.grad.any() and frozen[1].running_mean.equal(model[1].running_mean)
    model.load_state_dict(frozen.state_dict())
