"""What users declare: tables, and the features that read them."""

import operator
from dataclasses import KW_ONLY, dataclass
from typing import Any

import embank
from embank._arrays import as_count

FOLLOW_OPTIMIZER = "optimizer"
COMBINERS = ("sum", "mean", "sqrtn")


class TableConfig:
    """A table, declared as with TensorFlow's class of this name. `dim` is all that it needs.

    Without a `name` it is `table_<i>`, and without an `optimizer` it takes the layer's. Without
    a `combiner`, bags are pooled by the table's own, which is "mean" for a new table.
    `learning_rate` replaces the optimizer's: a number, a schedule, or "optimizer" for the rate of
    the Keras optimizer that trains the model. Other keywords go to `store.create_table`.
    """

    def __init__(
        self,
        vocabulary_size: int | None = None,
        dim: int | None = None,
        initializer: Any = None,
        optimizer: Any = None,
        combiner: str | None = None,
        name: str | None = None,
        *,
        learning_rate: Any = None,
        **options: Any,
    ) -> None:
        if dim is None:
            raise embank.InvalidArgumentError(
                "a TableConfig needs a dim, as in TableConfig(dim=64)"
            )
        if combiner not in (None, *COMBINERS):
            raise embank.InvalidArgumentError(
                f"combiner must be 'sum', 'mean' or 'sqrtn', not {combiner!r}"
            )
        self.vocabulary_size = vocabulary_size
        self.dim = dim
        self.initializer = initializer
        self.optimizer = optimizer
        self.combiner = combiner
        self.name = name
        self.learning_rate = learning_rate
        self.options = options

    def __repr__(self) -> str:
        return f"TableConfig(name={self.name!r}, dim={self.dim!r}, combiner={self.combiner!r})"


@dataclass(frozen=True)
class FeatureConfig:
    """One input of a table. Features with the same `TableConfig` share its rows and its steps.

    Ragged and sparse ids are pooled along their last axis, and dense ones are not, unless `pooled`
    says otherwise. With a `max_sequence_length`, that axis is cut or padded with zeros instead.

    The id `padding_id` reads as zeros, is left out of bags, and is never trained. `mask_zero` is
    that of `keras.layers.Embedding`. With either, rows that are not pooled carry a Keras mask.
    """

    table: TableConfig
    max_sequence_length: int = 0
    _: KW_ONLY
    name: str | None = None
    pooled: bool | None = None
    padding_id: int | None = None
    mask_zero: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.table, TableConfig):
            raise embank.InvalidArgumentError(
                f"a feature's table must be an embank.keras.TableConfig, not {self.table!r}"
            )
        length = as_count(self.max_sequence_length or 0, "max_sequence_length", 2**31)
        object.__setattr__(self, "max_sequence_length", length)
        if length and self.pooled:
            raise embank.InvalidArgumentError("a feature with a max_sequence_length is not pooled")
        if self.padding_id is not None:
            object.__setattr__(self, "padding_id", _as_id(self.padding_id))
            if self.mask_zero:
                raise embank.InvalidArgumentError("give padding_id or mask_zero, not both")


def _as_id(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not -(2**63) <= value < 2**64:
        raise embank.InvalidArgumentError(f"padding_id must be a 64-bit integer, not {value!r}")
    return (operator.index(value) + 2**63) % 2**64 - 2**63
