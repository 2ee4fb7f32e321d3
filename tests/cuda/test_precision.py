import threading

import pytest
import torch

from fastdp.kernels.reference.precision import in_full_precision

backends = torch.backends
MATMUL, CONV = backends.cuda.matmul, backends.cudnn.conv
# From the most general to the most specific.
SWITCHES = (backends, backends.cudnn, MATMUL, CONV)


@pytest.fixture(autouse=True)
def _all_switches_inherit():
    def reset():
        torch.set_float32_matmul_precision("highest")
        for switch in (*SWITCHES, backends.mkldnn.matmul):
            switch.fp32_precision = "none"

    reset()
    yield
    reset()


def precisions():
    return MATMUL.fp32_precision, CONV.fp32_precision


def inside_a_kernel(device, look=precisions):
    return in_full_precision(lambda _: look())(torch.ones(1, device=device))


@pytest.mark.parametrize("parent", SWITCHES[:2], ids=["all", "cuda"])
def test_an_inherited_switch_goes_on_following_its_parent(device, parent):
    parent.fp32_precision = "tf32"
    assert inside_a_kernel(device) == ("ieee", "ieee")
    assert precisions() == ("tf32", "tf32")
    parent.fp32_precision = "ieee"
    assert precisions() == ("ieee", "ieee")


@pytest.mark.parametrize("parent", SWITCHES[:2], ids=["all", "cuda"])
def test_a_switch_of_its_own_stays_so_when_its_parent_agrees(device, parent):
    parent.fp32_precision = MATMUL.fp32_precision = "tf32"
    assert inside_a_kernel(device) == ("ieee", "ieee")
    parent.fp32_precision = "ieee"
    assert precisions() == ("tf32", "ieee")


def test_the_older_switch_is_put_back(device):
    torch.set_float32_matmul_precision("high")
    assert inside_a_kernel(device)[0] == "ieee"
    assert MATMUL.allow_tf32 and torch.get_float32_matmul_precision() == "high"


def test_a_kernel_that_ends_leaves_that_of_another_thread_exact(device):
    MATMUL.fp32_precision, found = "tf32", []
    begun, ended = threading.Event(), threading.Event()
    x = torch.ones(1, device=device)

    def second(_):
        begun.set()
        ended.wait(5)
        found.append(MATMUL.fp32_precision)

    thread = threading.Thread(target=in_full_precision(second), args=[x])
    inside_a_kernel(device, lambda: (thread.start(), begun.wait(0.1)))
    ended.set()
    thread.join()
    assert found == ["ieee"] and MATMUL.fp32_precision == "tf32"
