"""These tests run on a real card or under `--simulate-cuda`, which test_simulated.py starts."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


def pytest_ignore_collect(collection_path):
    name = collection_path.name
    if name.startswith("test_"):
        return (name == "test_simulated.py") == torch.cuda.is_available() or None


@pytest.fixture
def device():
    if not torch.cuda.is_available():
        pytest.skip("it takes a GPU, or --simulate-cuda")
    return "cuda"


@pytest.fixture(autouse=True)
def _no_kernel_is_dropped():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fastdp dropped")
        yield


@pytest.fixture
def other_device(device):
    """One that is not current."""
    if torch.cuda.device_count() < 2:
        pytest.skip("it takes two GPUs")
    return torch.device(device, 1)


@pytest.fixture
def process_group():
    """Starts a group that sends nothing anywhere. Like NCCL's, one of several ranks lacks a CPU."""

    def start(ranks, rank=0):
        backend = "cuda:fake" if ranks > 1 else "cpu:fake,cuda:fake"
        dist.init_process_group(backend, rank=rank, world_size=ranks, store=FakeStore())
        return dist.group.WORLD

    yield start
    if dist.is_initialized():
        dist.destroy_process_group()
