"""CPU tensors that pose as CUDA ones, for emulated GPUs, whose kernels can read host memory.

A tensor's pretended GPU is noted on its storage, so views share it, and every operator hands it
on, in `backward` too. Like real ones, these tensors refuse numpy and mixing with other devices.
There is one stream, which runs its work at once. It holds for the calling thread alone.
"""

import contextlib
import ctypes
import types
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

DLPACK_CUDA = 2
# Marks a tensor that torch's C++ made with the options of another. Its device is unknown, because
# in C++ every stand-in is on the CPU.
ANYWHERE = "anywhere"
# These take indices from the host as well.
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)

_real_to_dlpack = torch.utils.dlpack.to_dlpack
_real_run_backward = torch.autograd._engine_run_backward
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _storage(tensor):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _place(tensor):
    return getattr(_storage(tensor), "pretended_gpu", None)


def _gpu(tensor):
    place = _place(tensor)
    return None if place is ANYWHERE else place


def _put(tensor, place):
    _storage(tensor).pretended_gpu = place
    return tensor


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def _ordinal(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return (device.index or 0) if device.type == "cuda" else None


class _Operators(TorchDispatchMode):
    """Refuses operands on several devices, and puts results on the device of the operands."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket is aten.copy_:
            return func(*args, **kwargs)
        operands = _tensors(args, kwargs)
        if func.overloadpacket in INDEXING:
            operands = [t for t in operands if t is args[0] or _gpu(t) is not None or _is_real(t)]
        places = {_place(t) for t in operands if t.ndim > 0 or _gpu(t) is not None} - {ANYWHERE}
        if len(places) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        result = func(*args, **kwargs)
        place = places.pop() if places else ANYWHERE
        if place is ANYWHERE and any(_place(t) is None for t in operands):
            place = None
        inputs = [_storage(t) for t in _tensors(args, kwargs)]
        for tensor in _tensors(result):
            if _place(tensor) is ANYWHERE or all(_storage(tensor) is not s for s in inputs):
                _put(tensor, place)
        return result


def _is_real(tensor):
    return tensor.dtype.is_floating_point


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place):
        ctx.source = _gpu(tensor)
        return _put(torch.empty_like(tensor), place).copy_(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return _Move.apply(gradient, ctx.source), None


def _to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and _ordinal(device) != _gpu(tensor):
        tensor, copy = _Move.apply(tensor, _ordinal(device)), False
    memory_format = memory_format or torch.preserve_format
    return tensor.to(dtype or tensor.dtype, copy=copy, memory_format=memory_format)


def _numpy(tensor, force=False):
    if force:
        tensor = _to(tensor, "cpu")
    if _gpu(tensor) is not None:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy")
    return tensor.numpy(force=force)


_REPLACED = {
    torch.Tensor.to: _to,
    torch.Tensor.cpu: lambda tensor: _to(tensor, "cpu"),
    torch.Tensor.cuda: lambda tensor, device=0: _to(tensor, device),
    torch.Tensor.numpy: _numpy,
    torch.Tensor.tolist: lambda tensor: _to(tensor, "cpu").tolist(),
    torch.Tensor.__array__: lambda tensor, dtype=None: _numpy(tensor).__array__(dtype),
}


class _Functions(TorchFunctionMode):
    """Serves the calls that name a device, before torch looks for a driver."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if torch._C._is_torch_function_enabled():
            for kind in (each for each in types if hasattr(each, "stands_for_table")):
                with _Functions():  # torch has left the mode, but embank's own calls need it.
                    result = kind.__torch_function__(func, types, args, kwargs)
                if result is not NotImplemented:
                    return result
        if func in _REPLACED:
            return _REPLACED[func](*args, **kwargs)
        if func is torch._C._nn._parse_to or isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        device = kwargs.pop("device", None)
        given = _tensors(args, kwargs)
        if device is not None and func in (torch.tensor, torch.as_tensor):
            return _to(_put_if_new(func(*args, **kwargs), None), device)
        result = func(*args, **kwargs)
        for tensor in _tensors(result):
            if device is not None:
                _put(tensor, _ordinal(device))
            else:
                _put_if_new(tensor, _place(given[0]) if given else None)
        return result


def _put_if_new(tensor, place):
    return _put(tensor, place) if _place(tensor) is ANYWHERE else tensor


def _run_backward(*args, **kwargs):
    with _Functions():  # torch has left the mode, to serve the call of backward().
        return _real_run_backward(*args, **kwargs)


def _to_dlpack(tensor):
    capsule = _real_to_dlpack(tensor)
    if (gpu := _gpu(tensor)) is not None:
        # A DLTensor starts with its data pointer, then the type and number of its device.
        device = _capsule_pointer(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p)
        (ctypes.c_int32 * 2).from_address(device)[:] = DLPACK_CUDA, gpu
    return capsule


def _from_dlpack(foreign):
    return foreign.tensor.detach()  # Only ForeignArray comes here, and torch would want a driver.


def _device(tensor):
    gpu = _gpu(tensor)
    return torch.device("cpu") if gpu is None else torch.device("cuda", gpu)


@contextlib.contextmanager
def pretend_cuda(gpu_count):
    """Inside the block, torch seems to have `gpu_count` GPUs."""
    properties = {
        "device": _device,
        "is_cuda": lambda tensor: _gpu(tensor) is not None,
        "is_cpu": lambda tensor: _gpu(tensor) is None,
    }
    functions = {
        "is_available": lambda: True,
        "device_count": lambda: gpu_count,
        "current_device": lambda: 0,
        "current_stream": lambda device=None: types.SimpleNamespace(cuda_stream=0),
        "synchronize": lambda device=None: None,
        "get_device_name": lambda device=None: "an emulated GPU",
    }
    with (
        mock.patch.multiple(torch.Tensor, **{k: property(v) for k, v in properties.items()}),
        mock.patch.multiple(torch.cuda, **functions),
        mock.patch.multiple(torch.utils.dlpack, to_dlpack=_to_dlpack, from_dlpack=_from_dlpack),
        mock.patch.object(torch.autograd, "_engine_run_backward", _run_backward),
        _Operators(),
        _Functions(),
    ):
        yield
