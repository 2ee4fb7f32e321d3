"""Names the optional extra that an integration lacks."""

import importlib.util


def require(extra: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"This part of fastdp needs {package}. In fastdp's checkout, run: "
                f"pip install '.[{extra}]'",
                name=package,
            )
