"""Options travel to C++ as JSON, where they are checked and their defaults are filled in."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from embank.errors import InvalidArgumentError

# Stands for "the default", which the constructor replaces with the real value.
DEFAULT: Any = None


@dataclasses.dataclass(frozen=True)
class Choice:
    """The base of optimizers and initializers. In JSON, `kind` names the subclass."""

    kind: ClassVar[str]


def _plain(value: Any, path: str) -> Any:
    if isinstance(value, type) and issubclass(value, Choice):
        raise InvalidArgumentError(f"{path} must be an instance, like {value.__name__}()")
    if isinstance(value, Choice):
        if not hasattr(value, "kind"):
            raise InvalidArgumentError(
                f"{type(value).__name__} is only a base: use one of its kinds"
            )
        value = {"kind": value.kind, **vars(value)}
    if isinstance(value, Mapping):
        return {str(k): _plain(v, f"{path}.{k}".lstrip(".")) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, path) for item in value]
    if isinstance(value, np.generic) or getattr(value, "shape", None) == ():
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        raise InvalidArgumentError(f"{path} must be a finite number, not {value}")
    if not isinstance(value, str | int | float | None):
        raise InvalidArgumentError(f"{path} cannot be a {type(value).__name__}")
    return value


def to_json(value: Any, path: str = "") -> str:
    return json.dumps(_plain(value, path))


def fill(choice: Choice, options: Mapping[str, Any]) -> None:
    for field in dataclasses.fields(choice):
        object.__setattr__(choice, field.name, options[field.name])
