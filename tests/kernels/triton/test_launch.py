"""What the launchers ask of a GPU, read from recorded launches.

The tensors are on the meta device, where reading a value back to the host is an error.
"""

import collections

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from fastdp.kernels.triton import KERNELS, why_missing
from fastdp.kernels.triton.launch import device_function, recording


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def binder(name):
    """Triton's own function from arguments to the key of their binary."""
    function = device_function(name)
    if not isinstance(function, JITFunction):
        function = JITFunction(function.fn, **function.kwargs)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(function.signature, function.params, backend)


def test_batch_size_and_length_do_not_recompile():
    with recording() as launches:
        for B, T in [(1, 17), (2, 32), (16, 33), (37, 100), (64, 512), (250, 1001)]:
            a, c, ids = meta(B, T, 1536), meta(B, dtype=torch.float), meta(B, T, dtype=torch.long)
            KERNELS["linear_ghost_norms"].run(a, a)
            KERNELS["linear_sample_grads"].run(a, a)
            KERNELS["linear_clipped_sum"].run(a, a, c, None)
            KERNELS["clip_factors"].run(meta(T, B, dtype=torch.float), 1.0)
            KERNELS["tied_add_lookups"].run(ids, a, meta(B, 100, 1536))
            KERNELS["row_norm_backward"].run(a, a, meta(1536), 1e-5, True)
            KERNELS["embedding_norms"].run(ids, a, -1)
            KERNELS["embedding_clipped_sum"].run(ids, a, 100, -1, c, None)
            KERNELS["kept_norms"].run([a] * B)
            KERNELS["kept_clipped_sums"].run([a] * B, c, None)
            KERNELS["add_noise"].run([c] * B, 1.0, B, [B**4] * 8, B**7, B - 1)
    binaries = collections.defaultdict(set)
    for launch in launches:
        _, *key = binder(launch.name)(*launch.args, **launch.options)
        dtypes = tuple(arg.dtype for arg in launch.args if torch.is_tensor(arg))
        binaries[(launch.name, dtypes), repr(launch.options)].add(repr(key))
    assert {name: keys for name, keys in binaries.items() if len(keys) > 1} == {}
    # The length only picks one of two sizes of tile.
    assert max(collections.Counter(name for name, _ in binaries).values()) == 2


@pytest.mark.parametrize(("dtype", "expected"), [(torch.float32, 3), (torch.bfloat16, 7)])
def test_many_tensors_share_a_launch(dtype, expected):
    """In 16 bits, those with aligned rows get launches of their own."""
    grads = [meta(8, size, dtype=dtype) for size in range(1, 40)]
    with recording() as launches:
        KERNELS["kept_norms"].run(grads)
        KERNELS["kept_clipped_sums"].run(grads, meta(8, dtype=torch.float), None)
        KERNELS["add_noise"].run([grad[0] for grad in grads], 1.0, 1.0, [0] * 8, 0, 0)
    assert len(launches) == expected


@pytest.mark.parametrize(
    ("target", "value", "reason"),
    [
        ("torch.cuda.get_device_capability", lambda device: (7, 5), "compute capability"),
        ("torch.version.hip", "7.0", "NVIDIA"),
        ("shutil.which", lambda name: None, "C compiler"),
    ],
)
def test_why_a_gpu_cannot_be_used(monkeypatch, target, value, reason):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: (8, 0))
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        assert why_missing("cuda") is None and "CUDA" in why_missing("cpu")
        monkeypatch.setattr(target, value)
        assert reason in why_missing("cuda")
