"""The examples of the manual's page run."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.distributed.pair import on_two_ranks
from tests.distributed.runs import assert_same_bits, flat

PAGE = Path(__file__).parents[2] / "docs/distributed.md"


@pytest.mark.skipif(torch.cuda.is_available(), reason="fully_shard would pick a GPU for each rank")
@on_two_ranks
def test_the_examples():
    examples = re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)
    for example, steps in zip(examples, (4, 1), strict=True):
        names = {}
        with mock.patch.multiple(
            dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
        ):
            exec(example, names)
        assert names["optimizer"].state_dict()["fastdp"]["steps"] == steps
        assert_same_bits(flat(names["model"].parameters()))
