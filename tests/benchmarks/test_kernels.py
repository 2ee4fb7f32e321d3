import importlib.util
import json
from pathlib import Path

import pytest
import torch

from fastdp._cli import calls
from fastdp._containers import tensors_in
from fastdp.kernels import reference
from fastdp.kernels.kernel import Kernel
from fastdp.ops import backends
from fastdp.ops._tuning import synthetic

CPU = torch.device("cpu")


@pytest.fixture
def kernels(monkeypatch):
    folder = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.syspath_prepend(folder)
    # By its path, since transformers brings a package of the same name.
    spec = importlib.util.spec_from_file_location("kernel_benchmark", folder / "kernels.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def toy_report(kernels, tmp_path, *options):
    file = tmp_path / "kernels.json"
    status = kernels.main(["--toy", "--repeats", "1", "--json", str(file), *options])
    return status, json.loads(file.read_text())


def test_every_kernel_gets_its_ratios(kernels, tmp_path):
    status, report = toy_report(kernels, tmp_path, "--device", "cpu")
    assert status == 0 and report["environment"]["torch"] in torch.__version__
    assert {row["kernel"] for row in report["rows"]} == set(reference.KERNELS)
    for row in report["rows"]:
        rates = report["rates"]
        floor = max(row["flops"] / rates["flops"], row["bytes"] / rates["bytes"])
        assert row["vs_floor"] == pytest.approx(row["seconds"] / floor)
        assert row["vs_best"] == max(row["vs_torch"], row["vs_plain"] or 0)


def test_a_wrong_kernel_is_not_timed(kernels, tmp_path, monkeypatch):
    right = reference.KERNELS["kept_norms"]
    options = (("native", Kernel(lambda grads: right.run(grads) / 2)), ("torch", right))
    monkeypatch.setattr(backends, "candidates", lambda *request: options)
    status, report = toy_report(kernels, tmp_path, "--kernels", "kept_norms")
    wrong, timed = report["rows"]
    assert status == 1 and "differs" in wrong["problem"]
    assert "seconds" not in wrong and timed["vs_torch"] == 1


def test_the_plain_compositions_do_the_same_job(kernels):
    plain = [call for call in kernels.toy_sweep(torch.float32) if call.kernel in kernels.PLAIN]
    for kernel, _, form in (call for call in plain if call.kernel != "add_noise"):
        args = synthetic.like(kernel, form, CPU)
        got, want = (run(*args) for run in (kernels.PLAIN[kernel], reference.KERNELS[kernel].run))
        torch.testing.assert_close(tensors_in(got), tensors_in(want), rtol=1e-4, atol=1e-4)


def test_the_floor_of_a_small_layer(kernels):
    made = {call.kernel: call for call in calls.linear(torch.bfloat16, 2, 3, 5, 7)}
    ghost, total = made["linear_ghost_norms"], made["linear_clipped_sum"]
    operands = 2 * 3 * (5 + 7) * 2
    found = kernels.least_work(ghost.kernel, ghost.args, torch.empty(2))
    assert found == (2 * 2 * 6 * (5 + 7), operands + 8)
    found = kernels.least_work(total.kernel, total.args, torch.empty(7, 5))
    assert found == (2 * 2 * 3 * 5 * 7, operands + 8 + 140)


def test_the_floor_of_several_layers_is_the_sum_of_theirs(kernels):
    ghost, total, *_ = calls.grouped(torch.bfloat16, 2, [(3, 5, 7), (1, 4, 2)])
    assert kernels.least_work(ghost.kernel, ghost.args, [])[0] == 2 * 2 * (6 * 12 + 6)
    assert kernels.least_work(total.kernel, total.args, [])[0] == 2 * 2 * (3 * 5 * 7 + 8)


def test_each_sweep_has_every_kernel(kernels):
    for sweep in (kernels.gpu_sweep, kernels.cpu_sweep):
        assert {call.kernel for call in sweep(torch.bfloat16)} == set(reference.KERNELS)
