"""An embedding store for recommender training.

store = embank.open()  # or embank.connect("127.0.0.1:7400")
users = store.create_table("users", dim=64, optimizer=embank.Adagrad(lr=0.05))
rows = users.pull(ids)
users.push(ids, grads)
"""

import importlib
from typing import TYPE_CHECKING

from embank import _native
from embank._batches import Bags, DenseParameters, Pulled, Rows
from embank._checkpoint import Checkpoint
from embank._checkpoint_info import CheckpointInfo
from embank._initializers import (
    Constant,
    Initializer,
    Normal,
    Ones,
    TruncatedNormal,
    Uniform,
    Zeros,
)
from embank._optimizers import SGD, Adagrad, Adam, Ftrl, Optimizer, RowwiseAdagrad
from embank._sources import connect, open
from embank._spec import TableSpec
from embank._store import Store
from embank._table import Table
from embank._texts import hash_ids
from embank.errors import (
    ConflictError,
    CorruptCheckpointError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    OutOfCapacityError,
    RolledBackError,
    StalePushError,
    TimeoutError,
    UnauthorizedError,
    UnavailableError,
)

if TYPE_CHECKING:
    from embank import formats as formats
    from embank.formats import export_checkpoint, import_checkpoint
else:

    def __getattr__(name: str) -> object:
        """The formats are imported at their first use, since few programs need them."""
        if name not in ("formats", "export_checkpoint", "import_checkpoint"):
            raise AttributeError(f"module 'embank' has no attribute {name!r}")
        formats = importlib.import_module("embank.formats")
        return formats if name == "formats" else getattr(formats, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "formats"})


__version__: str = _native.version

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Bags",
    "Checkpoint",
    "CheckpointInfo",
    "ConflictError",
    "Constant",
    "CorruptCheckpointError",
    "DenseParameters",
    "Error",
    "Ftrl",
    "Initializer",
    "InvalidArgumentError",
    "Normal",
    "NotFoundError",
    "Ones",
    "Optimizer",
    "OutOfCapacityError",
    "Pulled",
    "RolledBackError",
    "Rows",
    "RowwiseAdagrad",
    "StalePushError",
    "Store",
    "Table",
    "TableSpec",
    "TimeoutError",
    "TruncatedNormal",
    "UnauthorizedError",
    "UnavailableError",
    "Uniform",
    "Zeros",
    "connect",
    "export_checkpoint",
    "hash_ids",
    "import_checkpoint",
    "open",
]
