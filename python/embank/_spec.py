import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from embank._initializers import Initializer, initializer_from
from embank._optimizers import Optimizer, optimizer_from


@dataclass(frozen=True)
class TableSpec:
    """The arguments of `Store.create_table`, as the table stores them, with defaults filled in."""

    name: str
    dim: int
    optimizer: Optimizer
    initializer: Initializer
    seed: int
    dtype: str
    combiner: str
    vocabulary_size: int | None
    shards: int
    device: str
    admit_after: int
    max_pending: int
    ttl_steps: int | None
    max_rows: int | None
    imported: bool = False  # If so, the first `create_table` sets the optimizer and the like.


def spec_from(name: str, text: str) -> TableSpec:
    options = json.loads(text)
    options["optimizer"] = optimizer_from(options["optimizer"])
    options["initializer"] = initializer_from(options["initializer"])
    options["imported"] = "imported" in options
    return TableSpec(name, **options)


def dtype_name(dtype: Any) -> Any:
    """Lets `np.float16` or `torch.bfloat16` stand for its name."""
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        return np.dtype(dtype).name
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return dtype
