"""The strict cases of the compile check are what the GPU models launch."""

import pytest

from fastdp.kernels.triton import compile_cases, configs, model_cases
from tests.kernels.triton import compiling

pytestmark = pytest.mark.slow


# With TMA and large tiles, and without.
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_every_launch_of_the_models_is_a_strict_case(compiler, arch):
    pytest.importorskip("torchvision")
    count, missing = compiler(compiling.unchecked_launches, arch)
    assert count > 500 and not missing, "add their calls to model_cases.py"


@pytest.mark.parametrize("architecture", [80, 89, 90, 100])
def test_every_tile_that_the_tuner_may_choose_is_reached(architecture):
    found = [launch for _, launch in compile_cases.record(model_cases.calls(), architecture)]

    def reached(name, *keys):
        keys += ("DEPTH", "num_warps", "num_stages")
        return {tuple(x.options[key] for key in keys) for x in found if x.name == name}

    def offered(choose):
        lengths = (1, 49, 128, 196, 197, 1024, 2048, 8192)
        return {choose(T, architecture, other) for T in lengths for other in (False, True)}

    assert reached("grams.ghost_terms", "TILE", "TILE") == offered(configs.grouped_gram_tiles)
    assert reached("horner.clipped_sums", "TILE_P", "TILE_D") == offered(configs.horner_tiles)
    assert reached("products.clipped_packed_tiles", "TILE_P", "TILE_D") == {configs.PACKED_ALIGNED}
    convolutions = {configs.conv_tiles(p, architecture) for p in (64, 128)}
    assert reached("patches.kept_tiles", "TILE_P", "TILE_D") == convolutions
