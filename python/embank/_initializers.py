"""What a row holds before its first change: a function of the seed, the id and the column."""

import json
from dataclasses import dataclass
from typing import Any

from embank import _native
from embank._options import DEFAULT, Choice, fill, to_json


@dataclass(frozen=True)
class Initializer(Choice):
    """The base of the initializers."""

    def __post_init__(self) -> None:
        fill(self, json.loads(_native.complete_initializer(to_json(self, "initializer"))))


@dataclass(frozen=True)
class Zeros(Initializer):
    kind = "zeros"


@dataclass(frozen=True)
class Ones(Initializer):
    kind = "ones"


@dataclass(frozen=True)
class Constant(Initializer):
    kind = "constant"
    value: float = DEFAULT


@dataclass(frozen=True)
class Uniform(Initializer):
    """By default from -0.05 to 0.05."""

    kind = "uniform"
    low: float = DEFAULT
    high: float = DEFAULT


@dataclass(frozen=True)
class Normal(Initializer):
    """By default with mean 0 and std 0.05."""

    kind = "normal"
    mean: float = DEFAULT
    std: float = DEFAULT


@dataclass(frozen=True)
class TruncatedNormal(Initializer):
    """A normal distribution cut at two deviations, and not rescaled. Defaults as for Normal."""

    kind = "truncated_normal"
    mean: float = DEFAULT
    std: float = DEFAULT


_KINDS = {cls.kind: cls for cls in (Zeros, Ones, Constant, Uniform, Normal, TruncatedNormal)}


def initializer_from(options: dict[str, Any]) -> Initializer:
    return _KINDS[options["kind"]](**{k: v for k, v in options.items() if k != "kind"})
