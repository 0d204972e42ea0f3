"""Reads the arguments of the calls about checkpoints."""

import os
from collections.abc import Mapping
from numbers import Integral
from typing import TypeAlias

from embank import _native
from embank._arrays import Owner, as_count, as_name, as_path, require_mapping
from embank._checkpoint_info import CheckpointInfo
from embank.errors import InvalidArgumentError

Extra: TypeAlias = Mapping[str, bytes | bytearray | memoryview] | None
Which: TypeAlias = CheckpointInfo | int | str | os.PathLike[str] | None

_EXTRA = "checkpoint extra"


def as_extra(extra: Extra) -> dict[str, bytes]:
    """A copy, so that the caller's buffers may change while the checkpoint is written."""
    if extra is None:
        return {}
    require_mapping(extra, "extra")
    for name, value in extra.items():
        owner = Owner(as_name(name, _EXTRA), _EXTRA)
        if not isinstance(value, bytes | bytearray | memoryview):
            raise owner.error(f"it must be bytes, not {type(value).__name__}: serialize it first")
    return {name: bytes(value) for name, value in extra.items()}


def id_or_version(which: Which) -> tuple[str | None, int | None]:
    """The checkpoint's id or its version. Both are None if `which` means the newest."""
    if which is None:
        return None, None
    if isinstance(which, CheckpointInfo):
        return which.id, None
    if isinstance(which, str) and which.isascii() and os.sep not in which:
        return which, None
    if isinstance(which, str | os.PathLike):
        return _native.checkpoint_id(as_path(which, "the checkpoint")), None
    if isinstance(which, Integral):
        return None, as_count(which, "a checkpoint's version")
    raise InvalidArgumentError(
        f"a checkpoint is named by an item of checkpoints(), or by its version, id or path, "
        f"not by {which!r}"
    )
