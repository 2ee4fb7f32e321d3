import os

import pytest
import torch

# Triton reads this when a kernel is defined, so it is set before any is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def device():
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _seeded_and_in_full_precision():
    torch.backends.cudnn.allow_tf32 = False  # On by default, unlike TF32 for matrix products.
    torch.manual_seed(0)
