import importlib
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fastdp
from tests.engine.rows.oracle import passes_of
from tests.truth import flat_grad

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Full backward hook")]


@pytest.fixture
def step(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("step")


@pytest.mark.parametrize("workload", ["tiny", "cnn", "resnet"])
def test_every_private_method_takes_the_same_step(workload, step):
    pytest.importorskip("opacus")
    grads = []
    for name in step.METHODS.keys() - {step.BASELINE, step.FUSED}:
        setup = step.setup_for(workload, "cpu")
        setup = setup._replace(inputs=setup.inputs[:3], labels=setup.labels[:3], noise_multiplier=0)
        step.METHODS[name](setup)()
        grads.append(flat_grad(setup.model))
    assert all((grad - grads[0]).norm() < 1e-2 * grads[0].norm() for grad in grads[1:])


def test_peak_memory_is_what_was_held_at_once(step):
    def allocate():
        held = torch.ones(1000)
        for _ in range(3):
            held += torch.ones(1000)

    assert step.peak_bytes(allocate, "cpu") == 8000


def test_the_report_has_a_row_for_each_method(step, tmp_path, monkeypatch):
    pytest.importorskip("opacus")
    file = tmp_path / "step.json"
    arguments = ["--workloads", "tiny", "--repeats", "1", "--no-memory", "--json", str(file)]
    arguments += ["--plot", str(tmp_path / "step.png")]
    monkeypatch.setattr(sys, "argv", ["step.py", *arguments])
    step.main()
    rows = json.loads(file.read_text())["rows"]
    assert [row["method"] for row in rows] == [step.BASELINE, *step.PEERS, step.FASTDP]
    assert rows[-1]["error"] < 1e-5
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")


def test_a_workload_that_fails_loses_no_other(step, tmp_path, monkeypatch):
    file, seen = tmp_path / "step.json", []

    def too_large():
        seen.append(json.loads(file.read_text()))
        raise torch.OutOfMemoryError("no room\nand much advice")

    monkeypatch.setitem(step.WORKLOADS, "mlp", step.WORKLOADS["mlp"]._replace(build=too_large))
    monkeypatch.setitem(step.WORKLOADS, "cnn", step.WORKLOADS["tiny"])
    options = ["--repeats", "1", "--no-memory", "--peers", "--json", str(file)]
    assert step.main([*options, "--workloads", "tiny", "mlp", "cnn"]) == 1
    report = json.loads(file.read_text())
    assert [row["workload"] for row in report["rows"]] == ["tiny", "tiny", "cnn", "cnn"]
    assert report["failed"] == {"mlp": "OutOfMemoryError: no room"}
    assert seen[0]["rows"] == report["rows"][:2]


def test_host_time_ends_before_the_wait_for_the_device(step, monkeypatch):
    cuda = mock.Mock(spec=["synchronize", "current_stream", "Event", "step", "clock"])
    cuda.Event.return_value = mock.create_autospec(torch.cuda.Event, instance=True)
    cuda.Event.return_value.elapsed_time.return_value = 250.0
    cuda.clock.side_effect = [10.0, 10.125]
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", cuda)
        patch.setattr("measure.time", mock.Mock(perf_counter=cuda.clock))
        assert step.host_and_device_seconds(cuda.step, "cuda") == (0.125, 0.25)
    order = " ".join(call[0].rpartition(".")[2] for call in cuda.mock_calls)
    assert order.endswith("synchronize record clock step clock record synchronize elapsed_time")
    cuda.Event.assert_called_with(enable_timing=True)


@pytest.mark.parametrize("name", ["toy_vit", "toy_bert", "toy_llama_lora"])
def test_the_check_passes_in_both_precisions(name, step):
    found = step.check(step.WORKLOADS[name], "cpu", [step.FASTDP])[step.FASTDP]
    assert found["error"] < 1e-4 < found["bf16_error"] < found["bf16_tolerance"] < 0.1


@pytest.mark.parametrize(
    ("name", "excess", "constants"),
    [("toy_gpt2", 1.03, {}), ("toy_bert", 1.1, {"BF16_FACTOR": 1000})],
    ids=["distance", "length"],
)
def test_the_check_sees_a_fault_of_bf16_alone(name, excess, constants, step, monkeypatch):
    def faulty(setup):
        bound = setup.max_grad_norm * (excess if setup.mixed_precision else 1)
        return step.METHODS[step.FASTDP](setup._replace(max_grad_norm=bound))

    monkeypatch.setitem(step.METHODS, "faulty", faulty)
    for constant, value in constants.items():
        monkeypatch.setattr(f"step_check.{constant}", value)
    with pytest.raises(sys.modules["step_check"].WrongStep, match="in bf16, faulty"):
        step.check(step.WORKLOADS[name], "cpu", ["faulty"])


def test_attention_by_heads_gives_the_same_truth(step, monkeypatch):
    monkeypatch.setattr("step_check.MOST_SCORES", 0)
    checkpoint = mock.Mock(wraps=torch.utils.checkpoint.checkpoint)
    monkeypatch.setattr("step_check.checkpoint", checkpoint)
    found = step.check(step.WORKLOADS["toy_llama"], "cpu", [step.FASTDP])
    assert found[step.FASTDP]["error"] < 1e-4 and checkpoint.call_count == 4


def test_sharing_state_leaves_the_baseline_without_a_clipper(step):
    contest = step.GpuContest("toy_gpt2", "cpu", memory=False)
    with mock.patch.object(fastdp, "Clipper", wraps=fastdp.Clipper) as made:
        contest.start(step.FASTDP)
    private, plain = made.call_args.args[0], contest._shared.twin()
    stock = step.WORKLOADS["toy_gpt2"].model("cpu")
    assert list(map(type, plain.modules())) == list(map(type, stock.modules()))
    for one, other in zip(private.parameters(), plain.parameters(), strict=True):
        assert one.data_ptr() == other.data_ptr() and one.grad is not None and other.grad is None


@pytest.mark.parametrize("workload", ["pairs", "users", "packed", "experts", "graphs"])
def test_a_ragged_workload_matches_the_loop_in_one_pass(workload, step):
    ragged = step.ragged_step.WORKLOADS[workload]
    assert step.ragged_step.check(ragged, "cpu") < 1e-4
    model, generator = ragged.build(), torch.Generator().manual_seed(0)
    clipper = fastdp.Clipper(model, 1.0)
    for _ in range(2):
        losses, owners = ragged.losses(model, generator)
        passes = passes_of(clipper, losses, owners=owners)
    assert passes == 1
    assert "slow" not in str(clipper.plan)


def test_a_ragged_workload_is_reported_unless_it_is_wrong(step, monkeypatch, capsys):
    arguments = ["--workloads", "graphs", "--repeats", "1"]
    assert step.main(arguments) == 0
    assert "graphs             fastdp" in capsys.readouterr().out
    monkeypatch.setattr(step.ragged_step, "clipped_mean", lambda grads, bound: sum(grads))
    assert step.main(arguments) == 1
