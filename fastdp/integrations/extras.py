"""Names the optional package that an integration lacks, or has too old a version of."""

import importlib.metadata
import importlib.util
import re

# The lower bounds of the extras in pyproject.toml.
OLDEST = {"transformers": "5.27", "accelerate": "1.16", "trl": "1.21", "lightning": "2.6"}


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def require(extra: str, *packages: str) -> None:
    """Raises `ImportError` unless each package is installed and recent enough. Imports none."""
    advice = f"In fastdp's checkout, run: pip install '.[{extra}]'"
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"This part of fastdp needs {package}. {advice}", name=package
            )
        try:
            installed = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue  # A source tree on the path has no version to go by.
        if _release(installed) < _release(OLDEST[package]):
            raise ImportError(
                f"This part of fastdp needs {package} {OLDEST[package]} or later, but {installed} "
                f"is installed. {advice}",
                name=package,
            )
