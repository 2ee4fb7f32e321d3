"""Notes what a step asks of a CUDA device, real or simulated: launches, streams and host waits."""

import collections
import contextlib
import dataclasses
import sys
import weakref
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import fastdp
from fastdp.kernels.triton import launch
from fastdp.ops import backends
from tests.cuda.dispatching import INDEXING, KernelMode, name_of, only_describes, tensors_in

_PACKAGE, _TORCH, _HERE = (str(Path(f).parent) for f in (fastdp.__file__, torch.__file__, __file__))
# Their result, or its size, must be known on the host.
_READS = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"}
_READS |= {"_unique2", "unique_dim", "unique_consecutive"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# Where autograd's own nodes run, and where a site takes its gradient.
_IN_AUTOGRAD = ("autograd", "fastdp/_engine/objective.py", "fastdp/_engine/vjp.py:vjp")
_IN_AUTOGRAD += ("fastdp/_engine/sites/rules.py:backward",)


class Launch(NamedTuple):
    name: str  # Such as "aten.mm.default", "fastdp.kept_norms" or "triton.kept.norms".
    stream: torch.Stream
    dtypes: tuple  # Of its tensors.
    place: str


@dataclasses.dataclass
class Seen:
    launches: list = dataclasses.field(default_factory=list)
    # These three count by "place: cause".
    waits: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    # Launches that used what another stream wrote, with no `wait_stream` between the two.
    races: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    # fastdp's kernels that were run while another device was current.
    strays: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    @property
    def own_waits(self):
        """Without those of the model's own code."""
        return {wait: count for wait, count in self.waits.items() if wait.startswith("fastdp/")}

    @property
    def own_races(self):
        """Without those on a gradient that autograd passed on, and so has ordered itself."""
        return {race: n for race, n in self.races.items() if not race.startswith(_IN_AUTOGRAD)}

    @property
    def names(self):
        return {launch.name for launch in self.launches}

    @property
    def products(self):
        """The matrix products that fastdp's kernels leave to cuBLAS, without the sums of gᵢ."""
        places = ("fastdp/kernels/tensor_cores", "fastdp/kernels/reference/linear")
        places += ("fastdp/kernels/reference/conv",)
        return [one for one in self.launches if "mm." in one.name and one.place.startswith(places)]

    def named(self, prefix):
        return [one for one in self.launches if one.name.startswith(prefix)]


def _place():
    """The innermost caller that is not torch, nor only passing a call on."""
    frame = sys._getframe(1)
    while frame:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        passing = function == "__torch_function__" or file.endswith("interception/mode.py")
        own = file.startswith(_HERE) and not Path(file).name.startswith("test_")
        if not (passing or own or file.startswith(_TORCH)):
            name = "fastdp" + file[len(_PACKAGE) :] if file.startswith(_PACKAGE) else file
            return f"{name}:{function}"
        frame = frame.f_back
    return "autograd"


def _why_it_waits(op, args, kwargs):
    name = name_of(op)
    if name in ("_to_copy", "copy_"):
        source = args[name == "copy_"]
        target = args[0].device if name == "copy_" else kwargs.get("device") or source.device
        if target.type in (source.device.type, "meta") or not source.numel():
            return None
        queued = kwargs.get("non_blocking") or any(args[2:])
        # The driver may drain the stream before it stages memory that is not pinned.
        return (
            None if queued and (source.is_cuda or source.is_pinned()) else f"copy to {target.type}"
        )
    if name in INDEXING:
        indices = [index for index in args[1] if index is not None]
        fills = name != "index" and len(indices) == 1 and args[2].numel() == 1
        if any(index.is_cpu and index.dim() for index in indices):
            return "index on the host"
        if any(index.dtype == torch.bool for index in indices) and not fills:
            return "index by a mask"
    unsized = op is torch.ops.aten.repeat_interleave.Tensor and "output_size" not in kwargs
    return name if name in _READS or unsized else None


class _Watch(KernelMode):
    def __init__(self):
        super().__init__()
        self.seen = Seen()
        # By storage: the stream that last wrote it, and the number of that launch.
        self._writers = weakref.WeakKeyDictionary()
        # By stream: up to which launch it has waited for each other stream.
        self._waited = collections.defaultdict(collections.Counter)

    def wait(self, cause):
        self.seen.waits[f"{_place()}: {cause}"] += 1

    def ordered(self, later, earlier):
        later, earlier = _key(later), _key(earlier)
        self._waited[later] |= self._waited[earlier]
        self._waited[later][earlier] = len(self.seen.launches)

    def launched(self, name, used, written=()):
        used, written = ([t for t in tensors if t.is_cuda] for tensors in (used, written))
        if not used + written:
            return
        stream, place = torch.cuda.current_stream((used + written)[0].device), _place()
        self.seen.launches.append(Launch(name, stream, tuple(t.dtype for t in used), place))
        for tensor in used:
            own = _key(torch.cuda.current_stream(tensor.device))
            writer, number = self._writers.get(tensor.untyped_storage(), (own, 0))
            if writer != own and self._waited[own][writer] < number:
                self.seen.races[f"{place}: {name}"] += 1
        self.ready(written)

    def ready(self, tensors):
        """They can now be used on the current streams."""
        for tensor in map(torch.func.debug_unwrap, tensors):  # Under vmap they have no storage.
            if tensor.is_cuda:
                own = _key(torch.cuda.current_stream(tensor.device))
                self._writers[tensor.untyped_storage()] = own, len(self.seen.launches)

    def run(self, op, args, kwargs, tensors):
        result = op(*args, **kwargs)
        results = tensors_in(result)
        if only_describes(op) or not any(t.is_cuda for t in tensors + results):
            return result
        if cause := _why_it_waits(op, args, kwargs):
            self.wait(cause)
        if name_of(op) not in _ALLOCATIONS:
            changed = tensors_in(args[0]) if name_of(op).endswith("_") else []
            self.launched(str(op), tensors, results + changed)
        return result


def _key(stream):
    return stream.device_index, stream.stream_id


@contextlib.contextmanager
def watch():
    """Yields a `Seen`. The waits that autograd itself puts between streams do not show."""
    mode = _Watch()
    run, device_function = backends.run, launch.device_function
    engine = torch.autograd.graph._engine_run_backward

    def run_kernel(name, device, *args):
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            mode.seen.strays[name] += 1
        mode.launched(f"fastdp.{name}", tensors_in(args))
        result = run(name, device, *args)
        mode.ready(tensors_in(result))
        return result

    def run_backward(*args, **kwargs):
        grads = engine(*args, **kwargs)
        mode.ready(tensors_in(grads))
        return grads

    class TritonKernel(str):
        def __getitem__(self, grid):
            def start(*args, **options):
                mode.launched(f"triton.{self}", tensors_in(args))
                return device_function(str(self))[grid](*args, **options)

            return start

    def noting(owner, name, note):
        method = getattr(owner, name)
        patch.setattr(owner, name, lambda *args: (note(*args), method(*args))[1])

    with pytest.MonkeyPatch.context() as patch, mode:
        patch.setattr(backends, "run", run_kernel)
        patch.setattr(torch.autograd.graph, "_engine_run_backward", run_backward)
        patch.setattr(launch, "device_function", TritonKernel)
        noting(torch.cuda.Stream, "wait_stream", mode.ordered)
        for owner in (torch.cuda, torch.cuda.Stream, torch.cuda.Event):
            noting(owner, "synchronize", lambda *_: mode.wait("synchronize"))
        yield mode.seen
