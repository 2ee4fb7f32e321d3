"""Builds as much of the native extension as this machine can, and records what is missing."""

# setuptools ships no type information.
# mypy: disable-error-code="import-untyped"

import json
import os
import runpy
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError

ROOT = Path(__file__).resolve().parent
PACKAGE = Path("fastdp/kernels/native")
MODULE = "fastdp.kernels.native._C"
RECORD = "_build.json"

# Loaded by path: importing the package would need torch.
ninja_build = runpy.run_path(str(ROOT / "csrc/ninja_build.py"))
digests = runpy.run_path(str(ROOT / PACKAGE / "digests.py"))
BuildError = ninja_build["BuildError"]


def build_module() -> tuple[Path | None, dict[str, Any]]:
    """The compiled module if there is one, and the record of the build."""
    cuda = os.environ.get("FASTDP_CUDA") or "auto"
    if cuda not in ("auto", "0", "1"):
        raise OptionError(f"FASTDP_CUDA must be 0, 1 or auto; got {cuda!r}")
    # Not in pip's temporary folder, so that the next build can reuse it.
    folder = ROOT / "build" / f"native-{sysconfig.get_config_var('SOABI')}"
    stamps = {"INTERFACE": digests["interface_digest"](), "SOURCE": digests["source_digest"]()}
    record: dict[str, Any] = {"cpu": None, "cuda": "FASTDP_CUDA=0 was set", "architectures": []}
    if cuda != "0":
        try:
            nvcc = ninja_build["find_nvcc"]()
            architectures = ninja_build["cuda_architectures"](nvcc)
            module = ninja_build["build"](folder, stamps, nvcc, architectures)
            return module, {**record, "cuda": None, "architectures": architectures}
        except BuildError as error:
            if cuda == "1":
                raise CompileError(f"FASTDP_CUDA=1, but {error}") from error
            record["cuda"] = str(error)
    try:
        return ninja_build["build"](folder, stamps), record
    except BuildError as error:
        return None, {**record, "cpu": str(error), "cuda": str(error)}


class NinjaBuild(build_ext):
    def run(self) -> None:
        module, record = build_module()
        # An editable install and `--inplace` both get the source folder here.
        target = Path(self.get_ext_fullpath(MODULE))
        target.parent.mkdir(parents=True, exist_ok=True)
        # Removed, not overwritten: a running process may have the old one mapped.
        target.unlink(missing_ok=True)
        if module:
            shutil.copy(module, target)
        target.with_name(RECORD).write_text(json.dumps(record))
        self.written = [*([target.name] if module else []), RECORD]
        for part in ("cpu", "cuda"):
            if record[part]:
                print(f"fastdp: no native {part} kernels: {record[part]}", file=sys.stderr)

    def get_outputs(self) -> list[str]:
        return [str(self.build_lib / PACKAGE / name) for name in getattr(self, "written", [])]

    def get_output_mapping(self) -> dict[str, str]:
        outputs = self.get_outputs() if self.inplace else []
        return {output: str(PACKAGE / Path(output).name) for output in outputs}


setup(ext_modules=[Extension(MODULE, sources=[])], cmdclass={"build_ext": NinjaBuild})
