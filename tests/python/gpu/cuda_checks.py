"""Checks that hold alike for real CUDA tensors and for their stand-ins."""

import contextlib
import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from checks import assert_same_bits

aten = torch.ops.aten

IDS = [3, 1, 3, 0, 7, 7, 2, 0]
STARTS = [0, 3, 3, 4, 8]

# torch adds in another order on a GPU than on the CPU.
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)

# The host must read a value, or the size of the result, before these can return.
READ_BACK = (
    aten._local_scalar_dense,
    aten._unique2,
    aten.equal,
    aten.is_nonzero,
    aten.item,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
    aten.unique_dim,
)


class _HostTrips(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, torch.Tensor)]
        if any(t.is_cuda for t in tensors) and _involves_host(func, tensors, kwargs or {}):
            self.seen.append(str(func))
        return result


def _involves_host(func, tensors, kwargs):
    operator = func.overloadpacket
    if operator in (aten.copy_, aten._to_copy):
        return not all(t.is_cuda for t in tensors)
    if operator in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_):
        return any(t.dtype == torch.bool or (t.ndim > 0 and not t.is_cuda) for t in tensors)
    if operator is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return operator in READ_BACK


@contextlib.contextmanager
def host_trips(count):
    """torch must copy between the host and a GPU, or wait for one, exactly `count` times."""
    with _HostTrips() as trips:
        yield
    assert len(trips.seen) == count, trips.seen


def assert_rows(got, device, expected):
    """`got` is a tensor on `device`, with the bits of the array `expected`."""
    assert isinstance(got, torch.Tensor)
    assert got.device == device
    assert_same_bits(got.numpy(force=True), expected)


class ForeignArray:
    """A CUDA array of another library, such as CuPy: all that it offers is DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return 2, self.tensor.device.index
