"""Pulls and pushes of CUDA arrays.

C++ wants all features of one table in one place, so they move to the first usable GPU that any of
them is on. If there is none, as with a build that has no kernels, they go through the host.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from embank import _native
from embank._arrays import (
    ArrayLike,
    Floats,
    Owner,
    as_cuda_tensor,
    check_out_rows,
    check_rows,
    on_gpu,
)
from embank._batches import Bags, Feature, as_feature, ids_of
from embank._gpu_arrays import Exported, GpuFeature, as_gpu_feature, as_gpu_floats, upload
from embank.errors import InvalidArgumentError

if TYPE_CHECKING:
    import torch


def pull_to_gpus(
    client: _native.Client, requests: list[tuple[str, Any]], min_version: int
) -> tuple[Iterator[ArrayLike], int, int]:
    """Gives each request's rows on the device of its ids, and the oldest and newest version."""
    sources = [_gpu_of(ids_of(value), table, "ids") for table, value in requests]
    gpus: dict[str, torch.device] = {}
    for (table, _), source in zip(requests, sources, strict=True):
        if source is not None and table not in gpus and _usable(source):
            gpus[table] = source
    on_host = [as_feature(table, value) for table, value in requests if table not in gpus]
    on_gpus = [
        as_gpu_feature(table, value, gpus[table]) for table, value in requests if table in gpus
    ]
    matrices, tensors, version, newest = _pull(
        client, [feature for feature, _ in on_host], on_gpus, min_version
    )
    from_host = (
        matrix.reshape((*shape, matrix.shape[1]))
        for matrix, (_, shape) in zip(matrices, on_host, strict=True)
    )
    from_gpus = iter(tensors)
    rows: list[ArrayLike] = []
    for (table, _), source in zip(requests, sources, strict=True):
        if table in gpus:
            tensor = next(from_gpus)
            rows.append(tensor.cpu().numpy() if source is None else tensor.to(source))
        else:
            rows.append(next(from_host) if source is None else upload(next(from_host), source))
    return iter(rows), version, newest


def pull_into(client: _native.Client, table: str, value: ArrayLike | Bags, out: ArrayLike) -> None:
    """Fills `out`, which is on a GPU."""
    owner = Owner(table)
    target = _as_gpu_out(out, owner)
    if _usable(target.device):
        feature = as_gpu_feature(table, value, target.device)
        check_out_rows(target.shape, feature.shape, owner)
        fits = target.shape[-1] == client.dim(table)
        in_place = fits and target.is_contiguous() and not target.is_neg()
        _, (rows,), _, _ = _pull(client, [], [feature], 0, target if in_place else None)
    else:
        on_host, shape = as_feature(table, value)
        check_out_rows(target.shape, shape, owner)
        (matrix,), _, _ = client.pull([(on_host, None)], 0, ())
        rows = upload(matrix.reshape((*shape, matrix.shape[1])), target.device)
    if rows.shape != target.shape:
        shapes = f"{tuple(rows.shape)}, not {tuple(target.shape)}"
        raise owner.error(f"the shape of out must be {shapes}")
    if rows is not target:
        target.copy_(rows)


def gradients_on_gpu(table: str, pairs: Sequence[Sequence[Any]]) -> list[Exported]:
    """Exports one table's (ids, gradients) pairs. Gives none if they must go through the host."""
    sources = (_gpu_of(gradients, table, "the gradients") for _, gradients in pairs)
    device = next((source for source in sources if source is not None and _usable(source)), None)
    if device is None:
        return []
    owner = Owner(table)
    exported = []
    for value, gradients in pairs:
        feature = as_gpu_feature(table, value, device)
        matrix = as_gpu_floats(gradients, device, owner, "the gradients")
        check_rows(matrix.shape, feature.shape, owner, "the gradients")
        exported.append(feature.export(matrix))
    return exported


def _pull(
    client: _native.Client,
    on_host: list[Feature],
    on_gpus: list[GpuFeature],
    min_version: int,
    out: torch.Tensor | None = None,
) -> tuple[list[Floats], list[torch.Tensor], int, int]:
    """With `out`, the first attempt puts the rows of the one GPU feature there."""

    def attempt(tensors: list[torch.Tensor]) -> tuple[list[Floats], list[torch.Tensor], int, int]:
        matrices, version, newest = client.pull(
            [(feature, None) for feature in on_host],
            min_version,
            [feature.export(rows) for feature, rows in zip(on_gpus, tensors, strict=True)],
        )
        return matrices, tensors, version, newest

    dims = [client.dim(feature.table) for feature in on_gpus]
    try:
        return attempt(list(map(_empty_rows, on_gpus, dims)) if out is None else [out])
    except InvalidArgumentError:
        # The client learns from this refusal that a table was replaced by one of another dim.
        current = [client.dim(feature.table) for feature in on_gpus]
        if current == dims:
            raise
    return attempt(list(map(_empty_rows, on_gpus, current)))


def _empty_rows(feature: GpuFeature, dim: int) -> torch.Tensor:
    import torch

    return feature.ids.new_empty((*feature.shape, dim), dtype=torch.float32)


def _as_gpu_out(out: ArrayLike, owner: Owner) -> torch.Tensor:
    import torch

    target = as_cuda_tensor(out, owner, "out")
    if target.dtype != torch.float32:
        raise owner.error(f"out must be float32, not {target.dtype}")
    if not target.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(target.shape, target.stride(), strict=True)
    ):
        raise owner.error("out must be writable, but it is expanded: its elements share memory")
    return target


def _gpu_of(value: ArrayLike, table: str, what: str) -> torch.device | None:
    return as_cuda_tensor(value, Owner(table), what).device if on_gpu(value) else None


def _usable(device: torch.device) -> bool:
    return _native.gpu_problem(device.index) is None
