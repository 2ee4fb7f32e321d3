"""Counts the arithmetic, bytes and launches of code that runs on meta tensors."""

import contextlib
import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils.flop_counter import flop_registry

from fastdp._containers import tensors_in
from fastdp.kernels import tensor_cores
from fastdp.kernels.triton.launch import Launch, cdiv, device_function, recording
from fastdp.ops import backends, library
from fastdp.ops._tuning import signatures

_ALLOCATIONS = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty"}
_NO_WORK = _ALLOCATIONS | {"_unsafe_view", "detach_"}
# They touch only the entries that their indices pick.
_LOOKUPS = {"embedding", "gather", "nll_loss_forward"}
# So do these kernels, which move that many bytes for each: fp32 or bf16, read and written.
_TABLES = {"embedding_clipped_sum": 8, "tied_add_lookups": 4}


def _whole(count: int, size: int) -> int:
    return cdiv(count, size) * size


def _table_products(launch: Launch, rows: list[list[int]]) -> int:
    """Each row of the table starts with its first program, and has d, p and T at 4, 8 and 9."""
    options, depth, total = launch.options, launch.options["DEPTH"], 0
    for row, end in zip(rows, [*(row[0] for row in rows[1:]), launch.programs], strict=True):
        programs, d, p, T = end - row[0], row[4], row[8], row[9]
        if launch.name == "grams.ghost_terms":
            total += programs * options["TILE"] ** 2 * (_whole(d, depth) + _whole(p, depth))
        else:
            B, splits = launch.args[-2:]
            outputs = programs // splits * options["TILE_P"] * options["TILE_D"]
            total += outputs * B * _whole(T, depth)
    return total


def launch_flops(launch: Launch, tables: dict[Tensor, Tensor]) -> int:
    """Of a Triton launch's matrix products, with the zeros that fill its tiles up."""
    options = launch.options
    if "TMA" in options:
        table = launch.args[0]
        whole = next(
            held
            for sent, held in tables.items()
            if sent.untyped_storage() is table.untyped_storage()
        )
        rows = whole.as_strided(table.shape, table.stride(), table.storage_offset())
        return 2 * _table_products(launch, rows.tolist())
    if "PRECISION" not in options and "GEOMETRY" not in options:
        return 0
    parameters = inspect.signature(device_function(launch.name).fn).parameters
    sizes, depth = dict(zip(parameters, launch.args, strict=False)), options["DEPTH"]
    if launch.name == "norms.ghost_tiles":
        terms = _whole(sizes["d"], depth) + _whole(sizes["p"], depth)
        products = launch.programs * options["TILE"] ** 2 * terms
    else:
        outputs = launch.programs * options["TILE_P"] * options["TILE_D"]
        if launch.name in ("products.sample_tiles", "patches.kept_tiles"):
            products = outputs * _whole(sizes["T"], depth)
        else:
            B, T, share = sizes["B"], sizes["T"], sizes["share"]
            shares = [min(share, B - first) for first in range(0, B, share)]
            steps = {
                "products.clipped_tiles": B * cdiv(T, depth),
                "products.clipped_packed_tiles": sum(cdiv(n * T, depth) for n in shares),
            }[launch.name]
            products = outputs // len(shares) * steps * depth
    # "tf32x3" takes three products for each term.
    return 2 * products * int(options.get("PRECISION", "").partition("x")[2] or 1)


def _bytes(values: Any) -> int:
    """A broadcast axis is read once."""
    total = 0
    for tensor in tensors_in(values):
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        total += torch.Size(n for n, step in axes if step).numel() * tensor.element_size()
    return total


def _looked_up(kernel: str, ids: Tensor, g: Tensor, *rest: Any) -> int:
    """Of a kernel that touches one row of its table for each token."""
    return _bytes([ids, g]) + _TABLES[kernel] * g.numel() + 8 * ids.numel()


def _list_launches(tensors: list[Tensor]) -> int:
    """One launch of a `_foreach` op on two lists takes 64 tensors, or 320 blocks of 2¹⁶ values."""
    blocks = sum(cdiv(tensor.numel(), 65_536) for tensor in tensors)
    return max(cdiv(len(tensors), 64), cdiv(blocks, 320))


class Tally(TorchDispatchMode):
    """An aten op is one launch, which moves each operand once. Only matrix products are flops."""

    def __init__(self) -> None:
        super().__init__()
        self.flops = self.bytes = self.launches = 0
        # The flops of fastdp's kernels, by kernel and the shapes of their first two arguments.
        self.kernel_flops: Counter[str] = Counter()
        self.launched: list[Launch] = []
        # What each table of addresses held on the host.
        self._tables: dict[Tensor, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            # Inside an op, `reshape` and its like arrive whole, and would pass for views.
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        packet = func.overloadpacket
        if func.namespace != "aten" or func.is_view or packet.__name__ in _NO_WORK:
            return result
        if packet.__name__ == "_to_copy" and args[0].is_cpu:
            self._tables[result] = args[0]
        self.launches += _list_launches(args[0]) if packet.__name__.startswith("_foreach") else 1
        read = result if packet.__name__ in _LOOKUPS else args
        if packet.__name__ == "copy_":
            read = args[1]
        self.bytes += _bytes([read, result])
        if packet in flop_registry:
            operands = [arg for arg in args if not isinstance(arg, torch.dtype)]
            flops = flop_registry[packet](*operands, **kwargs, out_val=result)
            names = (argument.name for argument in func._schema.arguments)
            causal = dict(zip(names, args, strict=False)).get("is_causal")
            self.flops += flops // 2 if causal else flops
        return result

    def run_kernel(self, name: str, device: torch.device, *args: Any) -> Any:
        """Takes the place of `backends.run`: Triton's launchers run, and launch nothing."""
        kernel = backends.package("triton").KERNELS.get(name)
        if kernel is None or not kernel.accepts(*args):
            kernel = backends.package("torch").KERNELS[name]
        flops_before = self.flops
        # Inside an op's dispatch, the mode is off.
        counting = contextlib.nullcontext() if _get_current_dispatch_mode() is self else self
        with recording() as launches, counting:
            result = kernel.run(*args)
        self.launches += len(launches)
        self.launched += launches
        # Where no sample's rows cancel, the programs that would form gradients return at once.
        if launches and not signatures.must_repeat(name):
            self.flops += sum(launch_flops(launch, self._tables) for launch in launches)
            # A launch over many tensors gets their addresses in a table, not the tensors.
            once = _bytes([args, signatures.written(signatures.named(name, args)) or result])
            moved = max(once, sum(_bytes(launch.args) for launch in launches))
            self.bytes += min(moved, _looked_up(name, *args)) if name in _TABLES else moved
        shapes = " ".join(str(list(tensor.shape)) for tensor in tensors_in(args)[:2])
        self.kernel_flops[f"{name} {shapes}"] += self.flops - flops_before
        return result


@contextlib.contextmanager
def tallying() -> Iterator[Tally]:
    """Counts the block, in which meta tensors stand for those of an H100."""
    tally = Tally()
    with (
        mock.patch.object(library, "has_data", lambda tensor: True),
        mock.patch.object(
            tensor_cores, "takes", lambda tensor: tensor.dtype in tensor_cores.HALVES
        ),
        mock.patch.object(backends, "run", tally.run_kernel),
        tally,
    ):
        yield tally
