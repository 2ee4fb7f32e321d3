"""The other tests rely on the device being like CUDA, and on the watch seeing what it should."""

import threading

import pytest
import torch

from tests.cuda.support import mixed
from tests.cuda.watching import watch


def test_autocast_and_autograd_are_those_of_cuda(device):
    x, threads = torch.randn(2, 3, device=device, requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.current_thread()))
    with mixed():
        product = x @ x.T
        # The CPU's autocast leaves a softmax in 16 bits.
        assert (product.dtype, product.softmax(1).dtype) == (torch.bfloat16, torch.float32)
    product.sum().backward()
    assert threads and threads != [threading.current_thread()]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)


@pytest.mark.parametrize("product", [torch.mm, torch.bmm])
def test_products_of_16_bits_can_give_fp32(device, product):
    a = torch.randn((2, 8, 8) if product is torch.bmm else (8, 8)).bfloat16()
    found = product(a.to(device), a.to(device), out_dtype=torch.float32)
    torch.testing.assert_close(found.cpu(), product(a.double(), a.double()).float())


WAITING = {
    "item": lambda x: x.sum().item(),
    "tolist": lambda x: x.tolist(),
    "mask": lambda x: x[x > 0],
    "host index": lambda x: x[torch.tensor([0, 1])],
    "upload": lambda x: torch.ones(2).pin_memory().to(x.device),
    "pageable upload": lambda x: torch.ones(2).to(x.device, non_blocking=True),
    "synchronize": lambda x: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("name", WAITING)
def test_a_wait_is_seen(device, name):
    x = torch.randn(3, device=device)
    with watch() as seen:
        WAITING[name](x)
    assert seen.waits


@pytest.mark.parametrize("waits", [False, True])
def test_a_race_is_seen(device, waits):
    side = torch.cuda.Stream()
    with watch() as seen:
        x = torch.ones(3, device=device)
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.sum()
    assert seen.races.total() == (not waits) and not seen.waits
