from fastdp.kernels.kernel import Kernel

KERNELS: dict[str, Kernel] = {}


def why_missing(device_type: str) -> str | None:
    return "not built"
