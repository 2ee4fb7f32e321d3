"""One allocation of host memory, seen as a CPU tensor or as a CUDA tensor."""

import weakref

import torch

CPU = torch.device("cpu")
_storages = weakref.WeakSet()


def device_storage(host, device):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), device, host.nbytes())
    storage.host = host
    _storages.add(storage)
    return storage


def tensor_on(storage, like):
    """A CUDA tensor that is laid out in `storage` as `like` is in its own."""
    layout = {"size": like.shape, "stride": like.stride(), "storage_offset": like.storage_offset()}
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(
        {"dtype": like.dtype, **layout}, storage
    )


def on_device(host, device):
    return tensor_on(device_storage(host.untyped_storage(), device), host)


def on_host(tensor):
    """Call it with the simulation's dispatch mode off."""
    if not tensor.is_cuda:
        return tensor
    host = torch.empty(0, dtype=tensor.dtype, device=CPU)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return host.set_(tensor.untyped_storage().host, *layout)


def is_allocated(address, device):
    """Whether the address lies in a tensor on `device` that is still alive, or at its end."""
    own = (one for one in list(_storages) if one.device == device)
    return any(0 <= address - one.data_ptr() <= one.nbytes() for one in own)


def pinned(host):
    host.untyped_storage().is_page_locked = True
    return host


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "is_page_locked")
