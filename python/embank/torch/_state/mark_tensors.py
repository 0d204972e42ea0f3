"""A table's mark as a plain tensor, which stands for its weight in a `state_dict`.

Its numbers are floats, so that code which averages or casts a model's weights spoils it too. As an
integer it would pass for a counter and be kept, while the rows were left as they are.
"""

import struct
from typing import Any

import torch

from embank._marks import MARK_BYTES

NO_MARK = bytes(MARK_BYTES)  # No table has it.

_TAG = b"embank"
_COUNT = (len(_TAG) + MARK_BYTES) // 2
_WORDS = struct.Struct(f">{_COUNT}H")  # A float32 holds each of them exactly.


def as_tensor(mark: bytes) -> torch.Tensor:
    with torch.inference_mode(False):  # Its edits must be counted.
        return torch.tensor(_WORDS.unpack(_TAG + mark), dtype=torch.float32, device="cpu")


def as_mark(value: Any) -> bytes | None:
    """None if it is no mark. The numbers are rounded, so that an average of equal marks is one."""
    if not isinstance(value, torch.Tensor) or value.shape != (_COUNT,) or value.is_meta:
        return None
    try:
        data = _WORDS.pack(*map(round, value.tolist()))
    except (struct.error, ValueError, OverflowError, TypeError):
        return None
    return data.removeprefix(_TAG) if data.startswith(_TAG) else None
