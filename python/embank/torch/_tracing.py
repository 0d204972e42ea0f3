"""Refuses to be traced, exported or transformed: a graph would keep the rows of its example."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.fx import _symbolic_trace

from embank.torch._inputs import table_error

_is_jit_tracing = torch._C._is_tracing
_is_transforming = torch._C._are_functorch_transforms_active
# It also covers make_fx and torch.export. PyTorch used to keep it in a global.
_is_fx_tracing: Callable[[], bool] = getattr(
    _symbolic_trace, "_get_is_fx_tracing", lambda: vars(_symbolic_trace)["_is_fx_tracing_flag"]
)
_is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)


def refuse_tracing(table: str) -> None:
    """Call it before each read of a table, and before anything looks at the ids."""
    if _is_jit_tracing() or _is_transforming() or _is_fx_tracing():
        _refuse(table)


class Untraceable(torch.nn.Module):
    """Refuses the exporters that fail, or wrap our error in theirs, before a `forward` can."""

    tables: dict[str, Any]

    def __prepare_scriptable__(self) -> NoReturn:
        _refuse(next(iter(self.tables)))

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        # torch.export lists the modules before it hands the model to its tracer.
        if _is_exporting():
            _refuse(next(iter(self.tables)))
        yield from super().named_modules(*args, **kwargs)

    def __repr__(self) -> str:
        # The ONNX exporter prints the model, and afterwards catches every error.
        if (onnx := sys.modules.get("torch.onnx")) is not None and onnx.is_in_onnx_export():
            _refuse(next(iter(self.tables)))
        return super().__repr__()


def _refuse(table: str) -> NoReturn:
    raise table_error(
        table,
        "its rows are in the store, where torch.jit, torch.fx, torch.export, ONNX, vmap and the "
        "other transforms of torch.func cannot follow. Give them embank.torch.to_torch(model), "
        "a copy with plain layers that hold the rows",
    )
