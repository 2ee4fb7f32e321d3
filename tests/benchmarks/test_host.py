import importlib
import json
from pathlib import Path

import pytest
import torch

from fastdp.ops import backends

pytestmark = pytest.mark.slow
pytest.importorskip("peft")


@pytest.fixture
def host(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    threads = torch.get_num_threads()
    yield importlib.import_module("host")
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore:The gradients were made smaller")
def test_every_workload_runs_on_every_path(host, tmp_path):
    host.main(["--layers", "1", "--repeats", "1", "--json", str(tmp_path / "host.json")])
    rows = json.loads((tmp_path / "host.json").read_text())["rows"]
    assert len({(row["workload"], row["path"], row["sizes"]) for row in rows}) == 4 * 3 * 2
    assert all(row["error"] < 1e-5 and row["flat"] > 0 and row["per_layer"] > 0 for row in rows)
    assert backends.TUNED_DEVICES == ("cuda",)


@pytest.mark.parametrize("lowered", [False, True])
def test_the_launchers_path_takes_tritons_kernels(host, lowered):
    with host.without_launches():
        step = host.start(host.HOST_WORKLOADS["bert"], 1, "flat", False, lowered)
        backends.last_used.clear()
        step()
    assert set(backends.last_used.values()) == {"triton"}
    assert {"grouped_formed", "row_norm_backward", "add_noise"} <= backends.last_used.keys()


def test_a_wrong_step_is_not_timed(host, monkeypatch):
    monkeypatch.setattr(host, "clipped_mean", lambda grads, bound: sum(grads) / len(grads))
    with pytest.raises(host.WrongStep):
        host.check(host.HOST_WORKLOADS["vit"], 1)
