"""Checkpoint files: written whole or not at all, and read without running any code."""

import contextlib
import io
import os
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from fastdp.privacy.atomic_file import replacing

File = str | os.PathLike[str] | IO[bytes]

VERSION_KEY, VERSION = "fastdp_checkpoint_version", 1


def _numpy_numbers() -> Any:
    """Lets NumPy's scalars load: a metric or a σ often is one."""
    kinds = (np.float64, np.float32, np.int64, np.int32, np.bool_)
    wanted: list[Any] = [np.float64(0).__reduce__()[0], np.dtype]
    wanted += [type(np.dtype(kind)) for kind in kinds]
    # Leaving the context removes its entries, even those that the user had allowed before.
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([item for item in wanted if item not in allowed])


def _write(checkpoint: dict[str, Any], file: IO[bytes], options: dict[str, Any]) -> None:
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save({**checkpoint, VERSION_KEY: VERSION}, file, **options)
    finally:
        torch.serialization.set_crc32_options(had_checksums)
    file.seek(0)
    with _numpy_numbers():
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(file)
    if unsafe:
        raise ValueError(
            f"The checkpoint was not saved, as it would not load with weights_only=True: it holds "
            f"{', '.join(unsafe)}. Save plain values, such as vars(args), or allow these with "
            "torch.serialization.add_safe_globals when saving and loading."
        )


def save(checkpoint: dict[str, Any], path: File, options: dict[str, Any]) -> None:
    """Writes a checkpoint. An earlier file at `path` stays until the new one is complete."""
    if options.get("pickle_protocol", 2) != 2 or set(options) - {"pickle_protocol"}:
        raise ValueError(
            f"torch_save_kwargs={options!r} would change the checkpoint's format: leave them out"
        )
    if not isinstance(path, str | os.PathLike):
        buffer = io.BytesIO()
        _write(checkpoint, buffer, options)
        path.write(buffer.getbuffer())
        return
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The checkpoint's folder {str(target.parent)!r} does not exist")
    with replacing(target) as file:
        _write(checkpoint, file, options)


def _verify(file: IO[bytes]) -> None:
    """Tests the archive's checksums, which `torch.load` does not read."""
    with zipfile.ZipFile(file) as archive:
        # Torch skips the data of an entry that is marked as a folder, and zipfile does not.
        folders = (entry.filename for entry in archive.infolist() if entry.external_attr & 0x10)
        if damaged := archive.testzip() or next(folders, None):
            raise zipfile.BadZipFile(f"{damaged} fails its checksum")


class Onto(dict[str, str]):
    """A `map_location` for a model on `devices`, since the writer's GPU may be another rank's.

    What was saved from the CPU or from one of them goes back there, and the rest to the first.
    It is a dict because torch refuses a function for a tensor that wraps others.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._names = [str(device) for device in dict.fromkeys(devices) if device.type != "meta"]

    def get(self, location: Any, default: Any = None) -> Any:
        if str(location) in ("cpu", "meta", *self._names):
            return location
        first = next(iter(self._names), "cpu")
        return first if isinstance(location, str) else torch.device(first)


def load(path: File, options: dict[str, Any]) -> dict[str, Any]:
    """Reads one of fastdp's checkpoints, or one of Opacus's, which has no version."""
    if not options.get("weights_only", True) or "pickle_module" in options:
        raise ValueError(
            "Checkpoints load with weights_only=True. Allow the classes that you trust with "
            "torch.serialization.add_safe_globals."
        )
    options = {**options, "weights_only": True}
    file: IO[bytes]
    with contextlib.ExitStack() as stack:
        if isinstance(path, str | os.PathLike):
            name, file = repr(os.fspath(path)), stack.enter_context(open(path, "rb"))
        else:
            name, file = "stream", io.BytesIO(path.read())
        try:
            _verify(file)
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(
                f"The checkpoint {name} is damaged, or is not a checkpoint: {error}"
            ) from error
        file.seek(0)
        mapped = options.get("mmap") and not isinstance(file, io.BytesIO)
        try:
            with _numpy_numbers():
                checkpoint = torch.load(path if mapped else file, **options)
        except (pickle.UnpicklingError, RuntimeError, KeyError, EOFError, ValueError) as error:
            raise ValueError(f"The checkpoint {name} cannot be read: {error}") from error
    if not isinstance(checkpoint, dict):
        raise ValueError(f"The file {name} holds a {type(checkpoint).__name__}, not a checkpoint")
    if (version := checkpoint.pop(VERSION_KEY, VERSION)) != VERSION:
        raise ValueError(
            f"The checkpoint {name} has format version {version!r}, and this fastdp reads "
            f"version {VERSION}. Upgrade fastdp."
        )
    return checkpoint
