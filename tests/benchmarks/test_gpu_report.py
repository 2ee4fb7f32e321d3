import importlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
ABSENT = ("dp_accounting", "opacus", "cryptography")


@pytest.fixture
def gpu_report(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("gpu_report")


def python(code):
    return [sys.executable, "-c", code]


def stages_in(folder):
    return json.loads((folder / "gpu-rehearsal.json").read_text())["stages"]


def without(folder, *packages):
    """An environment in which these cannot be imported, and transformers says that it is 5.17."""
    (folder / "transformers-5.17.0.dist-info").mkdir(parents=True)
    (folder / "transformers-5.17.0.dist-info/METADATA").write_text("Version: 5.17.0")
    blocked = f"import sys; sys.modules.update(dict.fromkeys({packages}))"
    (folder / "sitecustomize.py").write_text(blocked)
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [folder, BENCHMARKS]))}


def test_the_rehearsal(tmp_path, tmp_path_factory):
    command = [sys.executable, BENCHMARKS / "gpu_report.py", "--rehearse", "--out", tmp_path]
    command += ["--total", "3600"]  # A busy machine must not cut a stage short.
    bare = without(tmp_path_factory.mktemp("site"), *ABSENT)
    done = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)
    table, stages = (tmp_path / "gpu-rehearsal.txt").read_text(), stages_in(tmp_path)
    assert done.returncode == 0, table
    passed = [name for name, stage in stages.items() if stage["status"] == "passed"]
    assert passed == ["check", "transformers", "steps", "info", "tests", "kernels"]
    rows = stages["transformers"]["figures"]["rows"]
    assert [row["method"] for row in rows] == ["non-private", "fastdp", "fastdp-fused"]
    assert all(row["host_seconds"] > 0 and row["device_seconds"] > 0 for row in rows)
    assert "host ms device ms" in done.stdout and done.stdout.count("toy_gpt2") == 3
    assert stages["kernels"]["figures"]["rows"] and stages["steps"]["figures"]["rows"]
    assert "deselected" in stages["tests"]["log"] and "linear_ghost_norms" in table
    assert len(list(tmp_path.iterdir())) == 2


def test_it_carries_on_and_resumes(gpu_report, tmp_path, monkeypatch):
    Stage = gpu_report.Stage
    stages = dict.fromkeys(gpu_report.STAGES, Stage([python("print('first run')")]))
    stages["build"] = Stage([python("pass"), python("raise SystemExit('no luck')")])
    monkeypatch.setattr(gpu_report, "plan", lambda architecture: stages)
    monkeypatch.setattr(gpu_report, "ROOT", tmp_path)
    monkeypatch.setenv("OUT", str(tmp_path / "out"))
    assert gpu_report.main(["--rehearse"]) == 1
    found = stages_in(tmp_path / "out")
    assert found["build"]["exit_codes"] == [0, 1] and found["steps"]["status"] == "passed"

    stages.update(dict.fromkeys(stages, Stage([python("print('second run')")])))
    monkeypatch.setenv("OUT", str(tmp_path / "emptied"))
    assert gpu_report.main(["--rehearse", "--resume"]) == 0
    assert gpu_report.main(["--rehearse", "--stages", "kernels"]) == 0
    again = [
        name for name, one in stages_in(tmp_path / "emptied").items() if "second" in one["log"]
    ]
    assert again == ["build", "kernels"] and len(stages_in(tmp_path / "reports")) == 9


def test_a_stage_is_stopped_at_its_limit(gpu_report, tmp_path):
    stage = gpu_report.Stage([python("import signal; signal.pause()")])
    result = gpu_report.run_stage(stage, tmp_path, dict(os.environ), limit=0.1)
    assert (result["status"], result["exit_codes"]) == ("timed out", [-signal.SIGKILL])
    assert gpu_report.LIMIT_SECONDS < 8 * 60


def test_without_a_gpu_it_suggests_the_rehearsal(gpu_report, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(SystemExit, match="2"):
        gpu_report.main([])
    assert "try --rehearse" in capsys.readouterr().err


def test_the_gpu_plan_leaves_out_what_is_not_installed(gpu_report, monkeypatch):
    monkeypatch.delenv("FASTDP_CUDA_ARCHS", raising=False)
    monkeypatch.setattr(gpu_report.shutil, "which", lambda *args, **kwargs: None)
    monkeypatch.setattr(gpu_report.importlib.util, "find_spec", lambda name: None)
    plan = gpu_report.plan("90")
    assert tuple(plan) == gpu_report.STAGES
    assert [name for name in plan if plan[name].skipped] == [
        "build",
        "transformers",
        "tests",
        "sanitizer",
        "training",
    ]
    assert (BENCHMARKS.parent / plan["training"].commands[0][-1]).is_file()
    assert plan["build"].environment == {"FASTDP_CUDA_ARCHS": "90"}
    assert plan["steps"].workloads == ("cnn", "mlp", "tiny")


def test_only_gpu_tests_with_their_packages_run(tmp_path):
    files = {
        "conftest.py": "import pytest\n@pytest.fixture\ndef device(): return 'cpu'",
        "test_a.py": "def test_gpu(device): pass\ndef test_cpu(): assert False",
        "test_b.py": "import an_absent_package\ndef test_gpu(device): pass",
        "test_c.py": "def test_gpu(device): import an_absent_package",
        "test_d.py": "import pytest\n@pytest.mark.parametrize('on', ['avx2', 'cuda'])\n"
        "def test_native(on): assert on == 'cuda'",
        "test_e.py": "def test_gpu(device): import json.absent_part",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "gpu_tests"]
    environment = os.environ | {"PYTHONPATH": str(BENCHMARKS)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "1 failed, 2 passed, 2 skipped, 2 deselected" in done.stdout
    # Ahead of the summary, which a run that is stopped never reaches.
    early = done.stdout.partition("= FAILURES =")[0]
    assert "FAILED test_e.py::test_gpu" in early and "an_absent_package is not installed" in early


def test_the_noise_and_lightning_tests_need_no_absent_package(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "gpu_tests", "-k"]
    command += ["bf16-mixed or the_stream_is_chacha20_and"]
    command += ["tests/ops/test_noise.py", "tests/integrations/test_lightning.py"]
    command += ["tests/kernels/native/test_noise.py", "tests/kernels/triton/test_noise.py"]
    (tmp_path / "test_old.py").write_text("import fastdp.integrations.huggingface")
    command += ["--rootdir", ".", "-c", "pyproject.toml", str(tmp_path / "test_old.py")]
    bare = without(tmp_path / "site", *ABSENT)
    done = subprocess.run(command, cwd=BENCHMARKS.parent, env=bare, capture_output=True, text=True)
    assert done.returncode == 0 and "3 passed, 1 skipped" in done.stdout, done.stdout
    assert "fastdp needs transformers 5.27 or later, but 5.17.0 is installed" in done.stdout


def test_the_gpu_plan_times_every_gpu_workload_right_after_the_check(gpu_report):
    plan = gpu_report.plan("90")
    assert gpu_report.STAGES[:4] == ("build", "check", "transformers", "steps")
    timed = {*plan["transformers"].workloads, *plan["steps"].workloads}
    workloads = importlib.import_module("workloads")
    assert workloads.GPU_WORKLOADS.keys() <= timed <= workloads.WORKLOADS.keys()


def test_slow_stages_leave_the_timings_a_quarter_of_the_time(gpu_report):
    stages = dict.fromkeys(gpu_report.STAGES, gpu_report.Stage([]))
    left, taken = gpu_report.TOTAL_SECONDS, {}
    for name in stages:
        taken[name] = gpu_report.share(name, stages, left)
        left -= taken[name]
    assert sum(taken.values()) == pytest.approx(480)
    assert taken["transformers"] + taken["steps"] > 120


# Stands in for step.py. A workload's name says what happens to it.
STEPS = """
import json, os, signal, sys
report = {"rows": [], "failed": {}}
for name in sys.argv[2:]:
    if name == "hangs":
        print(os.getpid(), flush=True)
        signal.pause()
    if name == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if name == "breaks":
        report["failed"][name] = "an illegal access"
    else:
        report["rows"].append({"workload": name, "method": "fastdp", "seconds": os.getpid()})
    with open(sys.argv[1], "w") as file:
        json.dump(report, file)
    if name == "breaks":
        sys.exit(1)
"""
PAUSE = "import signal; signal.pause()"


@pytest.fixture
def stages(gpu_report, monkeypatch):
    planned = dict.fromkeys(gpu_report.STAGES, gpu_report.Stage([], "not wanted"))
    monkeypatch.setattr(gpu_report, "plan", lambda architecture: planned)
    return planned


@pytest.fixture
def run(gpu_report, tmp_path):
    def run(*arguments):
        status = gpu_report.main(["--rehearse", "--out", str(tmp_path), *arguments])
        return status, stages_in(tmp_path)

    return run


def timings(gpu_report, *workloads):
    return gpu_report.Stage([[*python(STEPS), gpu_report.FIGURES]], workloads=workloads)


def rows_of(result):
    return {row["workload"]: row["seconds"] for row in result["figures"]["rows"]}


def test_a_crash_loses_one_workload(gpu_report, stages, run, capsys):
    stages["steps"] = timings(gpu_report, "a", "crashes", "b", "breaks", "c")
    status, found = run()
    assert (status, found["steps"]["status"]) == (1, "failed")
    assert list(rows_of(found["steps"])) == ["a", "b", "c"]
    assert list(found["steps"]["figures"]["failed"]) == ["crashes", "breaks"]
    assert "--stages steps --workloads crashes breaks" in capsys.readouterr().out


def test_when_time_runs_out_it_keeps_its_figures_and_can_go_on(gpu_report, stages, run, capsys):
    stages["steps"] = timings(gpu_report, "a", "hangs", "b")
    stages["tests"] = gpu_report.Stage([python(PAUSE)])
    began = time.monotonic()
    status, found = run("--total", "2")
    assert time.monotonic() - began < 5
    assert status == 0 and found["steps"]["status"] == found["tests"]["status"] == "out of time"
    printed = capsys.readouterr().out
    assert "Unfinished: steps" in printed and "--stages steps tests --workloads hangs b" in printed

    first = rows_of(found["steps"])
    stages["steps"] = timings(gpu_report, "a", "b")
    status, found = run("--resume", "--stages", "steps")
    assert status == 0 and first.items() < rows_of(found["steps"]).items()
    again = rows_of(run("--stages", "steps", "--workloads", "a")[1]["steps"])
    assert again["a"] != first["a"] and again["b"] == rows_of(found["steps"])["b"]


@pytest.mark.parametrize(
    ("name", "commands", "arguments", "expected"),
    [
        ("check", [PAUSE], ["--total", "0.1"], "out of time"),
        ("steps", None, ["--total", "0.1"], "out of time"),
        ("tests", [PAUSE], ["--total", "0.1", "--stages", "tests"], "out of time"),
        ("tests", [PAUSE], ["--limit", "0.1"], "timed out"),
        ("tests", [f"print('FAILED test_a'); {PAUSE}"], ["--total", "1.5"], "failed"),
        ("sanitizer", ["raise SystemExit(1)", PAUSE], ["--total", "1.5"], "failed"),
    ],
)
def test_what_does_not_pass_when_cut_short(
    name, commands, arguments, expected, gpu_report, stages, run
):
    stages[name] = timings(gpu_report, "hangs")
    if commands:
        stages[name] = gpu_report.Stage([python(code) for code in commands])
    status, found = run(*arguments)
    assert (status, found[name]["status"]) == (1, expected)


@pytest.mark.parametrize("arguments", [["--resume"], ["--stages", "info"]])
def test_every_run_builds(arguments, gpu_report, stages, run, tmp_path):
    extension = tmp_path / "extension"
    stages["build"] = gpu_report.Stage([python(f"open({str(extension)!r}, 'w')")])
    for _ in range(2):
        assert run(*arguments)[0] == 0 and extension.exists()
        extension.unlink()


@pytest.mark.parametrize("arguments", [["--total", "0"], ["--limit", "nan"], ["--workloads", "x"]])
def test_bad_arguments(arguments, run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(*arguments)
    assert f"error: {arguments[0]}" in capsys.readouterr().err


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
@pytest.mark.parametrize(("ending", "status"), [("terminate", "interrupted"), ("kill", "running")])
def test_figures_outlive_a_signal_and_the_stage_does_not(ending, status, gpu_report, tmp_path):
    script = f"""
import gpu_report
from stages import Stage
stages = dict.fromkeys(gpu_report.STAGES, Stage([], "not wanted"))
stages["steps"] = {timings(gpu_report, "a", "hangs")!r}
gpu_report.plan = lambda architecture: stages
gpu_report.stop_in_order()
gpu_report.main(["--rehearse", "--out", {str(tmp_path)!r}])
"""
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(python(script), cwd=BENCHMARKS, env=environment) as process:
        try:
            wait_for((tmp_path / "gpu-rehearsal.json").exists)
            wait_for(lambda: stages_in(tmp_path).get("steps", {}).get("figures", {}).get("rows"))
        finally:
            getattr(process, ending)()
    report = json.loads((tmp_path / "gpu-rehearsal.json").read_text())
    assert report["stages"]["steps"]["status"] == status and not report["passed"]
    wait_for(lambda: not is_running(rows_of(report["stages"]["steps"])["a"]))
