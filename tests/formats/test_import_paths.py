"""The paths that release 0.1.0 documented, or that its pickles hold, still lead somewhere."""

import pkgutil

import pytest

PATHS = {
    "privacy.sampling": "PoissonSampler",
    "privacy.schedules": "ExponentialNoise StepNoise LambdaNoise ExponentialGradClip StepGradClip "
    "LambdaGradClip",
    "ops.backends": "last_used",
    "kernels.triton.compile_check": "compile_all",
    "losses": "causal_lm_loss fused_cross_entropy token_cross_entropy",
    "nn.layers": "Linear Conv1d Conv2d Conv3d Embedding LayerNorm RMSNorm GroupNorm "
    "InstanceNorm1d InstanceNorm2d InstanceNorm3d",
    "nn.attachment": "ModuleHook",
    "integrations.opacus": "PrivacyEngine GradSampleModule",
    "integrations.opacus.grad_sample": "GradSampleModule",
    "integrations.opacus.accountants": "IAccountant RDPAccountant PRVAccountant create_accountant",
    "integrations.opacus.accountants.utils": "get_noise_multiplier",
    "integrations.opacus.data_loader": "DPDataLoader",
    "integrations.opacus.distributed": "DifferentiallyPrivateDistributedDataParallel",
    "integrations.opacus.optimizers": "DPOptimizer",
    "integrations.opacus.schedulers": "ExponentialNoise LambdaGradClip",
    "integrations.opacus.utils.batch_memory_manager": "BatchMemoryManager wrap_data_loader",
    "integrations.opacus.validators": "ModuleValidator",
    "integrations.huggingface": "DPTrainer DPSeq2SeqTrainer",
    "integrations.lightning": "DPCallback",
}


@pytest.mark.parametrize("module", PATHS)
def test_a_module_has_its_names(module):
    assert set(PATHS[module].split()) <= set(dir(pkgutil.resolve_name(f"fastdp.{module}")))
