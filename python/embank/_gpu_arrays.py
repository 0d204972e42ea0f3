"""Turns what users pass into contiguous tensors on one GPU, and those into what C++ takes.

torch is imported where it is used: only a caller with CUDA arrays needs it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from embank._arrays import ArrayLike, Floats, Ids, Owner, as_cuda_tensor, as_floats, as_ids, on_gpu
from embank._batches import Bags, check_bags
from embank._spec import dtype_name

if TYPE_CHECKING:
    import torch

# A feature in DLPack capsules, its rows or gradients, the GPU's ordinal and the stream's handle.
Exported: TypeAlias = tuple[tuple[str, object, object, object, str | None], object, int, int]


class GpuFeature(NamedTuple):
    table: str
    ids: torch.Tensor
    offsets: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    combiner: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the feature's rows, without the last axis."""
        return self.ids.shape if self.offsets is None else (len(self.offsets) - 1,)

    def export(self, matrix: torch.Tensor) -> Exported:
        """The result serves only one call, because C++ consumes the DLPack capsules."""
        import torch

        # Tensor.__dlpack__ refuses any GPU but the current one, and may synchronise streams.
        capsule = torch.utils.dlpack.to_dlpack  # type: ignore[attr-defined]
        offsets = None if self.offsets is None else capsule(self.offsets)
        weights = None if self.weights is None else capsule(self.weights)
        device = matrix.device
        return (
            (self.table, capsule(self.ids), offsets, weights, self.combiner),
            capsule(matrix),
            device.index,
            torch.cuda.current_stream(device).cuda_stream,
        )


def as_gpu_feature(table: str, value: ArrayLike | Bags, device: torch.device) -> GpuFeature:
    owner = Owner(table)
    if not isinstance(value, Bags):
        return GpuFeature(table, _as_gpu_ids(value, device, owner, "ids"))
    ids = _as_gpu_ids(value.ids, device, owner, "ids")
    offsets = _as_gpu_ids(value.offsets, device, owner, "offsets")
    given = value.weights
    weights = None if given is None else as_gpu_floats(given, device, owner, "weights")
    check_bags(ids, offsets, weights, value.combiner, owner)
    return GpuFeature(table, ids, offsets, weights, value.combiner)


def as_gpu_floats(value: ArrayLike, device: torch.device, owner: Owner, what: str) -> torch.Tensor:
    import torch

    if not on_gpu(value):
        return upload(as_floats(value, owner, what), device)
    tensor = as_cuda_tensor(value, owner, what)
    if tensor.dtype == torch.bool or tensor.dtype.is_complex:
        raise owner.error(f"{what} must be real numbers, not {dtype_name(tensor.dtype)}")
    return _contiguous(tensor, device, torch.float32)


def _as_gpu_ids(value: ArrayLike, device: torch.device, owner: Owner, what: str) -> torch.Tensor:
    import torch

    if not on_gpu(value):
        return upload(as_ids(value, owner, what), device)
    tensor = as_cuda_tensor(value, owner, what)
    if not holds_integers(tensor):
        raise owner.error(f"{what} must be integers, not {dtype_name(tensor.dtype)}")
    return _contiguous(signed(tensor), device, torch.int64)


def holds_integers(tensor: torch.Tensor) -> bool:
    """True for any empty tensor too: `torch.tensor([])` is of floats."""
    import torch

    dtype = tensor.dtype
    others = dtype.is_floating_point or dtype.is_complex or dtype == torch.bool
    return not others or tensor.numel() == 0


def signed(integers: torch.Tensor) -> torch.Tensor:
    """uint64 as int64, by its bit pattern. Other types stay."""
    import torch

    dtype = integers.dtype
    return integers.view(torch.int64) if dtype.itemsize == 8 and not dtype.is_signed else integers


def upload(array: Ids | Floats, device: torch.device) -> torch.Tensor:
    import torch

    # torch cannot view an array that is read-only or has a negative stride.
    viewable = array.flags.writeable and all(stride >= 0 for stride in array.strides)
    return torch.from_numpy(array if viewable else array.copy()).to(device)


def _contiguous(tensor: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    import torch

    if tensor.dtype != dtype or tensor.device != device:
        tensor = tensor.to(device, dtype, memory_format=torch.contiguous_format)
    return tensor.contiguous().resolve_neg()
