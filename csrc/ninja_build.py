"""Compiles the extension with ninja. Needs neither torch nor a GPU."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import pybind11

SOURCES = Path(__file__).resolve().parent
DEFAULT_ARCHITECTURES = ("75", "80", "89", "90", "100")
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
_X86_ISAS = {"avx2": _AVX2, "avx512": [*_AVX512, "-mprefer-vector-width=512"]}
_RULES = """\
rule compile
  command = $tool -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
rule link
  command = $tool $in $libraries -o $out
"""


class BuildError(Exception):
    """Says why a part of the extension cannot be built."""


def run(command: Sequence[str], stdin: str = "") -> str:
    try:
        done = subprocess.run(
            command, input=stdin, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise BuildError(f"{command[0]} cannot be run: {error.strerror}") from error
    output = done.stdout + done.stderr
    if done.returncode:
        lines = output.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if re.search(r"error\b ?[:#]|fatal", line)), lines[-1])
        print(output, file=sys.stderr)
        raise BuildError(f"{Path(command[0]).name} failed: {cause.strip()[:300]}")
    return output


def find_compiler() -> list[str]:
    chosen = os.environ.get("CXX")
    for command in [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"no C++ compiler was found (tried {chosen or 'c++, g++ and clang++'})")


def find_nvcc() -> str:
    if home := os.environ.get("CUDA_HOME"):
        nvcc, tried = shutil.which(f"{home}/bin/nvcc"), "in CUDA_HOME"
    else:
        nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
        tried = "on PATH or in /usr/local/cuda"
    if nvcc is None:
        raise BuildError(f"nvcc was not found {tried}")
    return nvcc


def cuda_architectures(nvcc: str) -> list[str]:
    known = re.findall(r"sm_(\d+)", run([nvcc, "--list-gpu-code"]))
    asked = re.findall(r"[^\s,;]+", os.environ.get("FASTDP_CUDA_ARCHS", ""))
    chosen = [name.removeprefix("sm_").replace(".", "") for name in asked]
    if unknown := [name for name in chosen if name not in known]:
        raise BuildError(f"FASTDP_CUDA_ARCHS names {', '.join(unknown)}, unknown to this nvcc")
    chosen = chosen or [name for name in DEFAULT_ARCHITECTURES if name in known]
    if not chosen:
        raise BuildError("this nvcc is too old: it does not know sm_75")
    return sorted(set(chosen), key=int)


def nvcc_command(nvcc: str, architectures: Sequence[str]) -> list[str]:
    codes = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in architectures]
    ptx = f"-gencode=arch=compute_{architectures[-1]},code=compute_{architectures[-1]}"
    host = "-Xcompiler=-fPIC,-fvisibility=hidden"
    return [nvcc, "-std=c++17", "-O3", f"-I{SOURCES}", host, *codes, ptx]


def _cuda_libraries(nvcc: str) -> list[str]:
    # nvcc may be a wrapper script, so it is asked where its libraries are.
    plan = run([nvcc, "--dryrun", "-o", "unused", "unused.o"])
    lines = re.findall(r"^#\$ LIBRARIES=(.*)$", plan, re.MULTILINE)
    folders = [word for line in lines for word in shlex.split(line) if word.startswith("-L")]
    # Hidden, so that this runtime and torch's own never resolve to each other.
    return [*folders, "-lcudart_static", "-ldl", "-lrt", "-lpthread", "-Wl,--exclude-libs,ALL"]


def _openmp_flags(compiler: list[str], folder: Path) -> list[str]:
    # Only GCC's runtime is the one that torch's Linux wheels load; a second one would fight it.
    if os.environ.get("FASTDP_OPENMP") == "0" or sys.platform != "linux":
        return []
    probe = "#ifdef __clang__\n#error not libgomp\n#endif\n#include <omp.h>\n"
    probe += "int main() { return omp_get_max_threads(); }\n"
    try:
        run([*compiler, "-fopenmp", "-xc++", "-", "-o", str(folder / "openmp_probe")], probe)
    except BuildError:
        return []
    return ["-fopenmp"]


def _path(path: Path) -> str:
    return re.sub(r"([$ :])", r"$\1", str(path))


def _variable(name: str, words: Sequence[str]) -> str:
    return f"  {name} = {shlex.join(words).replace('$', '$$')}\n"


def build(
    folder: Path,
    digests: dict[str, str],
    nvcc: str | None = None,
    architectures: Sequence[str] = (),
) -> Path:
    """Brings the module in `folder` up to date, with the CUDA kernels if given `nvcc`."""
    compiler = find_compiler()
    folder.mkdir(parents=True, exist_ok=True)
    openmp = _openmp_flags(compiler, folder)
    cxx = [*compiler, "-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", f"-I{SOURCES}"]
    cxx += ["-Wall", "-Wextra", *shlex.split(os.environ.get("CXXFLAGS", ""))]
    # After the user's flags: the kernels test for NaN, and rely on the order of their sums.
    cxx += ["-fno-fast-math", "-ffp-contract=fast", "-fno-math-errno"]
    bindings = [*cxx, "-O1", "-isystem", pybind11.get_include()]
    bindings += ["-isystem", sysconfig.get_path("include")]
    defines = [f'-DFASTDP_{name}_DIGEST="{digest}"' for name, digest in digests.items()]
    objects = {
        "bindings.o": ("bindings.cpp", bindings),
        "build_info.o": ("build_info.cpp", [*cxx, *defines]),
        "dispatch.o": ("cpu/dispatch.cpp", cxx),
        "threads.o": ("cpu/threads.cpp", [*cxx, *openmp]),
    }
    # The compiler's target decides, as it does in dispatch.cpp: it need not be this machine.
    x86 = "#define __x86_64__ " in run([*cxx, "-dM", "-E", "-xc++", "-"])
    for isa, flags in {"baseline": [], **(_X86_ISAS if x86 else {})}.items():
        objects[f"{isa}.o"] = ("cpu/kernels.cpp", [*cxx, *flags, f"-DFASTDP_ISA={isa}"])
    libraries = [*openmp, *shlex.split(os.environ.get("LDFLAGS", ""))]
    if sys.platform == "darwin":
        libraries += ["-undefined", "dynamic_lookup"]
    if nvcc:
        objects["cuda.o"] = ("cuda/kernels.cu", nvcc_command(nvcc, architectures))
        libraries += _cuda_libraries(nvcc)
    else:
        objects["no_cuda.o"] = ("cuda/absent.cpp", cxx)

    plan = _RULES
    for name, (source, tool) in objects.items():
        plan += f"build {name}: compile {_path(SOURCES / source)}\n" + _variable("tool", tool)
    plan += f"build module.so: link {' '.join(objects)}\n"
    plan += _variable("tool", [*compiler, "-shared"]) + _variable("libraries", libraries)
    (folder / "build.ninja").write_text(plan)
    ninja = shutil.which("ninja") or str(Path(sysconfig.get_path("scripts")) / "ninja")
    jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
    print(run([ninja, "-C", str(folder), *jobs]))
    return folder / "module.so"
