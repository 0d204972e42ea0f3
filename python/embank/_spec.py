import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from embank._arrays import Owner, as_name
from embank._initializers import Initializer, initializer_from
from embank._optimizers import Optimizer, optimizer_from
from embank._options import to_json
from embank.errors import InvalidArgumentError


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
    # Nobody has stated the optimizer, so a framework replaces it with that of its model.
    follows_trainer: bool = False


def spec_from(name: str, text: str) -> TableSpec:
    options = json.loads(text)
    options["optimizer"] = optimizer_from(options["optimizer"])
    options["initializer"] = initializer_from(options["initializer"])
    options["imported"] = "imported" in options
    return TableSpec(name, **options)


def spec_json(name: str, dim: int, /, **options: Any) -> str:
    """The JSON of what a call of `create_table` with these arguments states."""
    known = {field.name for field in fields(TableSpec)} - {
        "name",
        "dim",
        "imported",
        "follows_trainer",
    }
    if unknown := options.keys() - known:
        raise TypeError(f"create_table() got an unexpected keyword argument {min(unknown)!r}")
    stated = {key: value for key, value in options.items() if value is not None}
    if "device" in stated:
        stated["device"] = str(stated["device"])
    return options_json(name, {"dim": dim, **stated})


def options_json(name: str, options: Mapping[str, Any]) -> str:
    """The JSON of some of a table's options. An error names the table."""
    owner = Owner(as_name(name))
    try:
        return to_json({k: dtype_name(v) if k == "dtype" else v for k, v in options.items()})
    except InvalidArgumentError as error:
        raise owner.error(str(error)) from None


def dtype_name(dtype: Any) -> Any:
    """Lets `np.float16` or `torch.bfloat16` stand for its name."""
    if isinstance(dtype, np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
        return np.dtype(dtype).name
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    return dtype
