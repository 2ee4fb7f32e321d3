"""`torch.cuda` without a driver. Work is done at once, so a stream is an id with no queue."""

import ctypes
import itertools
import types

import torch

from tests.cuda.simulation import memory

DEVICES = 2
_CUDA = int(torch._C._autograd.DeviceType.CUDA)
_PROPERTIES = types.SimpleNamespace(
    name="simulated",
    major=9,
    minor=0,
    multi_processor_count=4,
    total_memory=80 << 30,
    L2_cache_size=1 << 16,
    shared_memory_per_block_optin=227 << 10,
    warp_size=32,
)
_launches = 0
_new_stream_id = itertools.count(1).__next__


def count_launch():
    global _launches
    _launches += 1


def indexed(device):
    """`device`, with "cuda" or None read as the current one."""
    if isinstance(device, int):
        return torch.device("cuda", device)
    device = torch.device(device or "cuda")
    unnamed = device.type == "cuda" and device.index is None
    return torch.device("cuda", _current_device()) if unnamed else device


def _nothing(*args, **kwargs):
    return None


def _idle(names):
    """A function of its own for each name, since Dynamo tells torch's functions by identity."""
    return {name: lambda *_, **__: None for name in names.split()}


def _current_device():
    return torch._C._accelerator_getDeviceIndex()


def _exchange_device(index):
    earlier = _current_device()
    if index >= 0:
        torch._C._accelerator_setDeviceIndex(index)
    return earlier


class Stream(torch.Stream):
    """Autograd notes the current one on each node, and makes it current again in backward."""

    def __new__(cls, device=None, priority=0, **identity):
        new = {"stream_id": _new_stream_id(), "device_index": indexed(device).index}
        return super().__new__(cls, **identity or {**new, "device_type": _CUDA})

    cuda_stream = property(lambda self: self.stream_id)
    wait_event = synchronize = _nothing

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event


class Event:
    """A launch takes a microsecond, so whatever is chosen by timing is the same in each run."""

    def __init__(self, enable_timing=False, **options):
        self._timed, self._stamp = enable_timing, None

    wait = synchronize = _nothing

    def record(self, stream=None):
        self._stamp = _launches

    def query(self):
        return True

    def elapsed_time(self, end):
        if not (self._timed and end._timed) or None in (self._stamp, end._stamp):
            raise ValueError("Both events must be timed and recorded")
        return (end._stamp - self._stamp) / 1e3


def _current_stream(device=None):
    index = indexed(device).index
    found = torch._C._accelerator_getStream(index)
    return Stream(stream_id=found.stream_id, device_index=index, device_type=_CUDA)


_PlainGenerator = torch.Generator


class _AnyGenerator(type(_PlainGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, _PlainGenerator)


class Generator(_PlainGenerator, metaclass=_AnyGenerator):
    """All random numbers come from the CPU's generators."""

    def __new__(cls, device="cpu"):
        self = super().__new__(cls, "cpu")
        self._device = indexed(device)
        return self

    device = property(lambda self: self._device)


def _claim_a_context():
    """Autograd asks `CUDAHooks::hasPrimaryContext`, the fifth virtual method, which has no patch.

    So the hooks get a copy of their table, in which that method says yes.
    """
    library = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")
    get_hooks = library._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, word = get_hooks(), ctypes.sizeof(ctypes.c_void_p)
    # Two words of type information come before the methods.
    table = (ctypes.c_void_p * 128).from_buffer_copy(
        ctypes.string_at(hooks[0] - 2 * word, 128 * word)
    )
    yes = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda *_: True)
    table[2 + 4] = ctypes.cast(yes, ctypes.c_void_p)
    hooks[0] = ctypes.addressof(table) + 2 * word
    for needed in (table, yes):  # Torch uses them until the process ends.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(needed))


def _patch_storages():
    """These allocate below the dispatcher."""
    resize = torch.UntypedStorage.resize_

    def resize_(storage, size):
        if not storage.is_cuda:
            return resize(storage, size)
        # FSDP frees and allocates by resizing. The memory stays, but holds NaN from then on.
        if size == 0:
            ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())
        elif size > storage.nbytes():
            raise NotImplementedError("a storage that grows is not simulated")
        return storage

    def restore(storage, location):
        if location.startswith("cuda"):
            return memory.device_storage(storage, indexed(location))

    torch.UntypedStorage.resize_ = resize_
    torch.serialization.register_package(0, _nothing, restore)


def install():
    # The guard that torch has for fake tensors: each thread's current device and streams.
    torch._C._ensureCUDADeviceGuardSet()
    _claim_a_context()
    _patch_storages()
    random = {
        **_idle("manual_seed manual_seed_all set_rng_state set_rng_state_all"),
        "get_rng_state": lambda *_: torch.zeros(1, dtype=torch.uint8),
        "get_rng_state_all": lambda: [],
    }
    vars(torch.cuda.random).update(random)
    vars(torch.cuda).update(
        random,
        **_idle("_lazy_init init empty_cache synchronize reset_peak_memory_stats"),
        **_idle("set_sync_debug_mode"),
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: DEVICES,
        current_device=_current_device,
        set_device=lambda device: _exchange_device(indexed(device).index),
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),
        get_device_properties=lambda *_: _PROPERTIES,
        memory_allocated=lambda *_: 0,
        max_memory_allocated=lambda *_: 0,
        Stream=Stream,
        Event=Event,
        current_stream=_current_stream,
        set_stream=lambda stream: torch._C._accelerator_setStream(stream),
    )
    torch._C._cuda_getCurrentRawStream = lambda i: torch._C._accelerator_getStream(i).stream_id
    vars(torch._C).update(_idle("_cuda_clearCublasWorkspaces"))
    torch._subclasses.fake_tensor.init_gpu_context = _nothing
    torch.Generator = Generator
