"""What an imported checkpoint remembers of its source, in `extra`, to give it back unchanged."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from embank.formats._dtypes import STRING, Array, storage
from embank.formats._files import damaged, reason
from embank.formats._source import Layout
from embank.formats._tensors import bytes_of

PREFIX = "imported/"  # The store copies extras with this prefix into every later checkpoint.
_RECORD = PREFIX + "origin"
_DATA = PREFIX + "data"
_FORMAT_VERSION = 1


@dataclass
class Original:
    """A tensor of the source. If the store cannot hold it, `span` locates it in `Origin.data`."""

    name: str
    role: Literal["table", "dense", "kept"]
    dtype: str
    shape: list[int]
    big_endian: bool = False
    span: list[int] | None = None


@dataclass
class Origin:
    format: str = ""
    as_guessed: bool = False  # The tables were guessed, with neither notes nor options.
    tables: dict[str, Layout] = field(default_factory=dict)
    tensors: dict[str, Original] = field(default_factory=dict)  # By key.
    details: dict[str, Any] = field(default_factory=dict)
    data: bytes | bytearray = field(default_factory=bytearray)

    def keep(self, key: str, values: Array) -> None:
        start = len(self.data)
        self.data += to_bytes(values, self.tensors[key].dtype)
        self.tensors[key].span = [start, len(self.data)]

    def kept(self, key: str) -> Array | None:
        original = self.tensors.get(key)
        if original is None or original.span is None:
            return None
        data = memoryview(self.data)[slice(*original.span)]
        return from_bytes(data, original.dtype).reshape(original.shape)

    def to_extra(self) -> dict[str, bytes]:
        record = dataclasses.asdict(dataclasses.replace(self, data=b""))
        del record["data"]
        text = json.dumps({"format_version": _FORMAT_VERSION, **record})
        return {_RECORD: text.encode(), _DATA: bytes(self.data)}

    @classmethod
    def from_extra(cls, extra: Mapping[str, bytes], path: str) -> "Origin":
        if _RECORD not in extra:
            return cls()
        try:
            record = json.loads(extra[_RECORD])
            if record.pop("format_version") != _FORMAT_VERSION:
                raise ValueError(f"this release reads only format_version {_FORMAT_VERSION}")
            record["tables"] = {name: Layout(**each) for name, each in record["tables"].items()}
            record["tensors"] = {key: Original(**each) for key, each in record["tensors"].items()}
            return cls(**record, data=extra[_DATA])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged(path, f"the extra {_RECORD!r} cannot be read: {reason(error)}") from None


def to_bytes(values: Array, dtype: str) -> bytes | memoryview:
    if dtype == STRING:
        return json.dumps([text.decode("latin-1") for text in values.flat]).encode()
    return bytes_of(values)


def from_bytes(data: bytes | memoryview, dtype: str) -> Array:
    if dtype == STRING:
        return np.array([text.encode("latin-1") for text in json.loads(bytes(data))], object)
    return np.frombuffer(data, storage(dtype))
