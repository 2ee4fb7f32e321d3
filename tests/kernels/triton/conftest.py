import importlib.util
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

if importlib.util.find_spec("triton") is None:
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True)
def _quiet_interpreter():
    """The interpreter runs on NumPy, which warns of NaNs and of arrays used as loop bounds."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|numpy")
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="triton")
        yield


@pytest.fixture(scope="session")
def compiler(tmp_path_factory):
    """Calls a function in another process, since Triton interprets or compiles for a whole one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "0")
            patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
            pool.submit(int).result()
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture(params=["fp32", "tf32", "bf16", "fp16"])
def mode(request):
    matmul, conv = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = matmul.fp32_precision, conv.fp32_precision
    matmul.fp32_precision = conv.fp32_precision = "tf32" if request.param == "tf32" else "ieee"
    yield request.param
    matmul.fp32_precision, conv.fp32_precision = before


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param
