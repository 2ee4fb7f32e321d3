"""A torch that is not as assumed is refused by name, and only one package assumes anything."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import fastdp
from fastdp._torch_compat import lookup, nodes, self_check
from fastdp._torch_compat.node_examples import EXAMPLES
from fastdp._torch_compat.node_families import FAMILIES

# The two that are left out also name an axis and a layer.
OPERATIONS = EXAMPLES.keys() - {"T", "Embedding"}
PACKAGE = Path(fastdp.__file__).parent


@pytest.fixture
def unchecked():
    self_check.check_torch.cache_clear()
    self_check.check_backward_engine.cache_clear()


def node_named(name):
    """Stands for a torch in which a method makes a node of this name, which saves nothing."""
    forward = staticmethod(lambda ctx, x: x.clone())
    function = type(torch.autograd.Function)(name, (torch.autograd.Function,), {"forward": forward})
    outputs = []  # In torch 2.11, a node does not outlive its output.
    return lambda x, *args: outputs.append(function.apply(x)) or outputs[-1]


@pytest.mark.parametrize(
    ("method", "node", "named"),
    [
        ("index_select", "SelectIndices", "the autograd node IndexSelectBackward"),
        ("scatter_add", "ScatterSum", "the autograd node ScatterAddBackward"),
        ("index_select", "IndexSelect", "IndexSelectBackward._saved_dim"),
        ("transpose", "Transpose", "TransposeBackward._saved_dim"),
    ],
)
def test_a_changed_node_is_refused_by_name(method, node, named, unchecked, monkeypatch):
    monkeypatch.setattr(torch.Tensor, method, node_named(node))
    model = nn.Linear(2, 2)
    for _ in range(2):
        with pytest.raises(fastdp.FastDPError, match=re.escape(f"relies on {named},")):
            fastdp.Clipper(model, 1.0)
    assert type(model) is nn.Linear


def test_a_missing_name_is_refused_and_does_not_stop_the_import(unchecked, monkeypatch):
    monkeypatch.setattr(lookup, "missing", [])
    stand_in = lookup.private("torch._C._no_such_name")
    for use in (stand_in, lambda: fastdp.Clipper(nn.Linear(2, 2), 1.0)):
        with pytest.raises(fastdp.FastDPError, match=r"torch\._C\._no_such_name"):
            use()


def test_an_engine_that_writes_gradients_is_refused(unchecked, monkeypatch):
    engine = torch.autograd.graph._engine_run_backward
    monkeypatch.setattr(
        torch.autograd.graph,
        "_engine_run_backward",
        lambda *args, accumulate_grad: engine(*args, accumulate_grad=True),
    )
    model = nn.Linear(2, 2)
    clipper = fastdp.Clipper(model, 1.0)
    with pytest.raises(fastdp.FastDPError, match="_engine_run_backward"):
        clipper.backward(model(torch.randn(3, 2)).sum(1))
    assert model.weight.grad is None


def test_the_check_neither_minds_nor_changes_the_callers_state(unchecked):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        self_check.check_torch()
        self_check.check_backward_engine()
    assert torch.equal(state, torch.get_rng_state())


AFTER_THE_MAIN_THREAD = """
import threading, torch, fastdp

def train():
    threading.main_thread().join()
    model = torch.nn.Linear(2, 2)
    fastdp.Clipper(model, 1.0).backward(model(torch.randn(3, 2)).sum(1))
    print(model.weight.grad is not None)

threading.Thread(target=train).start()
"""


@pytest.mark.slow
def test_the_check_runs_after_the_main_thread_has_ended():
    command = [sys.executable, "-c", AFTER_THE_MAIN_THREAD]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert run.stdout.strip() == "True", run.stderr


def test_every_operation_that_is_named_is_checked():
    constants = [value for name, value in vars(nodes).items() if name.isupper() and name != "LEAF"]
    named = set().union(*({value} if isinstance(value, str) else value for value in constants))
    assert named <= set(EXAMPLES) <= named | FAMILIES.keys()


def private_uses(tree):
    """What ruff's SLF001 does not see: imports, and names in strings."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            paths = (f"{getattr(node, 'module', '')}.{name.name}".strip(".") for name in node.names)
            yield from (path for path in paths if re.match(r"torch\b.*\._|gc\b", path))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            text = node.value
            if text in OPERATIONS or re.fullmatch(r"_saved_\w+|\w+Backward\d?", text):
                yield text


def test_no_other_package_names_torchs_insides_or_searches_the_heap():
    planted = 'import gc\nfrom torch._C import x\nimport torch.utils._pytree\n"Index", "_saved_dim"'
    assert len(list(private_uses(ast.parse(planted)))) == 5
    sources = (path for path in PACKAGE.rglob("*.py") if "_torch_compat" not in path.parts)
    found = {path: [*private_uses(ast.parse(path.read_bytes()))] for path in sources}
    assert {path: uses for path, uses in found.items() if uses} == {}
