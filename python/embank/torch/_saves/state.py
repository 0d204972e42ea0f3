"""A trainer's state as bytes, read back without running code from the checkpoint."""

import contextlib
import io
import pickle
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

import embank

_ADVICE = (
    "allow their classes with torch.serialization.add_safe_globals, or if you trust the "
    "checkpoint, pass weights_only=False to embank.torch.load or read_state"
)


def to_bytes(state: dict[str, Any]) -> bytes:
    if not isinstance(state, Mapping):
        raise embank.InvalidArgumentError(
            f"the state must be a dict of state_dicts and the like, not a {type(state).__name__}"
        )
    file = io.BytesIO()
    try:
        torch.save(state, file)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise embank.InvalidArgumentError(f"the state cannot be saved: {error}") from error
    _warn_of_unsafe_objects(file)
    return file.getvalue()


def from_bytes(data: bytes, weights_only: bool, path: str) -> Any:
    try:
        with _allowing_numpy():
            return torch.load(io.BytesIO(data), map_location="cpu", weights_only=weights_only)
    except pickle.UnpicklingError as error:
        if not weights_only:
            raise
        raise embank.InvalidArgumentError(
            f"the state in {path} holds objects other than tensors and plain values: {_ADVICE}"
        ) from error


def _warn_of_unsafe_objects(file: io.BytesIO) -> None:
    """Warns at saving time of what `load` would refuse, rather than after a crash."""
    find = getattr(torch.serialization, "get_unsafe_globals_in_checkpoint", None)  # PyTorch 2.6
    if find is None:
        return
    file.seek(0)
    with _allowing_numpy():
        names = sorted(find(file))
    if names:
        warnings.warn(
            f"the state holds objects of {', '.join(names)}. To load it, {_ADVICE}", stacklevel=1
        )


def _allowing_numpy() -> contextlib.AbstractContextManager[Any]:
    """Lets torch.load read numpy's numbers, which are harmless and common in a saved state."""
    if not hasattr(torch.serialization, "safe_globals"):  # PyTorch 2.5
        return contextlib.nullcontext()
    makers = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0], np.ndarray, np.dtype]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFD"}
    # Leaving the context forbids its classes again, even those that the user had allowed.
    allowed = torch.serialization.get_safe_globals()
    wanted: list[Any] = [each for each in (*makers, *dtypes) if each not in allowed]
    return torch.serialization.safe_globals(wanted)
