"""The package as users get it: installed outside the checkout, running the manual's examples."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, cwd, **variables):
    # The other tests run on optimised kernels, and the CUDA build has tests of its own.
    environment = {**os.environ, "FASTDP_CUDA": "0", "CXXFLAGS": "-O0", **variables}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def repository(tmp_path):
    """The working tree's own files, committed, without anything that was built in it."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path / "repository"
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (("init",), ("add", "."), (*identity, "commit", "-m", "Snapshot")):
        run("git", *command, cwd=copy)
    return copy


def wheel_from_sdist(repository):
    run(sys.executable, "-m", "build", cwd=repository)  # Builds the sdist, then the wheel from it.
    return str(next((repository / "dist").glob("*.whl")))


def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel_from_sdist, git_url])
def test_the_readme_example_runs_on_compiled_kernels(source, repository, tmp_path):
    target = str(tmp_path / "site")
    install = ("-m", "pip", "install", "--no-deps", "--target", target, source(repository))
    run(sys.executable, *install, cwd=tmp_path)
    shutil.rmtree(repository)
    (example,) = examples(ROOT / "README.md")
    report = "print(fastdp.ops.backends.last_used['add_noise'], fastdp.__file__)"
    output = run(sys.executable, "-c", example + report, cwd=tmp_path, PYTHONPATH=target)
    assert "3.weight   ghost" in output
    assert 1.5 < float(re.search(r"epsilon: (.*)", output)[1]) < 2.5
    assert output.splitlines()[-1].startswith(f"native {target}")


def test_the_ops_example_clips_and_adds_noise():
    names = {}
    one_layer, grouped = examples(ROOT / "docs/ops.md")
    exec(one_layer, names)
    assert (names["factors"] * names["norms"]).tolist() == pytest.approx([1] * 8)
    assert names["total"].std().item() == pytest.approx(1 / 8, rel=0.1)
    exec(grouped, names)
    assert (names["first"].shape, names["second"].shape) == ((32, 64), (10, 32))


def test_the_demo_learns():
    pytest.importorskip("sklearn")
    output = run(sys.executable, "examples/digits.py", "--steps=60", cwd=ROOT, PYTHONPATH=str(ROOT))
    assert float(re.search(r"accuracy: ([\d.]+)% private", output)[1]) > 80
    assert 3 < float(re.search(r"ε=([\d.]+) at δ=1e-05", output)[1]) < 4
    assert re.search(r"backend: \w+.*\nstep time: .* non-private", output)
