"""Protocol buffers without generated code, and the fields of messages too large to parse."""

import functools
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from embank.formats._files import damaged, import_optional

# The fields that embank uses, by message: "[repeated] TYPE NAME NUMBER".
_SCHEMA = {
    "Dim": ["int64 size 1"],
    "Shape": ["repeated Dim dim 2"],
    # TensorFlow's tensor bundle.
    "Header": ["int32 num_shards 1", "int32 endianness 2"],
    "Extent": ["int64 start 1", "int64 length 2"],
    "Slice": ["repeated Extent extent 1"],
    "Entry": [
        *("int32 dtype 1", "Shape shape 2", "int32 shard_id 3", "int64 offset 4"),
        *("int64 size 5", "fixed32 crc32c 6", "repeated Slice slices 7"),
    ],
    "State": ["bytes model_checkpoint_path 1"],
    # Its object graph.
    "Attribute": ["bytes full_name 2", "bytes checkpoint_key 3"],
    "Child": ["int32 node_id 1", "bytes local_name 2"],
    "Node": ["repeated Child children 1", "repeated Attribute attributes 2"],
    "Graph": ["repeated Node nodes 1"],
    # ElasticDL.
    "TableInfo": ["bytes name 1", "int64 dim 2", "bytes initializer 3", "int32 dtype 4"],
    "TensorHead": ["int32 dtype 1", "Shape shape 2"],
    "Ids": ["repeated int64 ids 2"],
}

# TensorFlow's DataType.
DTYPES = {
    **{1: "float32", 2: "float64", 3: "int32", 4: "uint8", 5: "int16", 6: "int8", 7: "string"},
    **{8: "complex64", 9: "int64", 10: "bool", 11: "qint8", 12: "quint8", 13: "qint32"},
    **{14: "bfloat16", 15: "qint16", 16: "quint16", 17: "uint16", 18: "complex128", 19: "float16"},
    **{22: "uint32", 23: "uint64", 24: "float8_e5m2", 25: "float8_e4m3fn"},
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}

MAX_VARINT_BYTES = 10


@functools.cache
def _classes() -> dict[str, Any]:
    def part(name: str) -> Any:
        return import_optional(f"google.protobuf.{name}", "elasticdl")

    descriptors = part("descriptor_pb2")
    Field = descriptors.FieldDescriptorProto
    file = descriptors.FileDescriptorProto(name="formats.proto")
    for name, lines in _SCHEMA.items():
        fields = file.message_type.add(name=name).field
        for *repeated, kind, field_name, number in map(str.split, lines):
            label = Field.LABEL_REPEATED if repeated else Field.LABEL_OPTIONAL
            added = fields.add(name=field_name, number=int(number), label=label)
            if kind in _SCHEMA:
                added.type, added.type_name = Field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = Field.Type.Value(f"TYPE_{kind.upper()}")
                if repeated:
                    added.options.packed = True
    pool = part("descriptor_pool").DescriptorPool()
    pool.Add(file)
    class_of = part("message_factory").GetMessageClass
    return {name: class_of(pool.FindMessageTypeByName(name)) for name in _SCHEMA}


def message(kind: str, /, **fields: Any) -> Any:
    return _classes()[kind](**fields)


def parse(kind: str, data: bytes, file: object) -> Any:
    parsed = message(kind)
    try:
        parsed.ParseFromString(data)
    except import_optional("google.protobuf.message", "elasticdl").DecodeError as error:
        raise damaged(file, f"it is damaged: {error}") from None
    return parsed


def parse_text(kind: str, data: bytes, file: object) -> Any:
    text_format = import_optional("google.protobuf.text_format", "tensorflow")
    try:
        return text_format.Parse(data.decode("utf-8-sig"), message(kind), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeError) as error:
        raise damaged(file, f"it is damaged: {error}") from None


def shape_of(parsed: Any) -> tuple[int, ...]:
    return tuple(dim.size for dim in parsed.shape.dim)


def text_of(data: bytes, file: object) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise damaged(file, f"the name {data[:80]!r} is not UTF-8") from None


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def read_varint(stream: IO[bytes], file: object) -> int:
    value = 0
    for shift in range(0, 7 * MAX_VARINT_BYTES, 7):
        if not (byte := stream.read(1)):
            raise damaged(file, "it is cut short")
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise damaged(file, "it is damaged: a number does not end")


def field_head(number: int, size: int) -> bytes:
    """What precedes the `size` bytes of a message, a text or a packed field."""
    return varint(number << 3 | 2) + varint(size)


class Span(NamedTuple):
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    def read(self, stream: IO[bytes]) -> bytes:
        stream.seek(self.start)
        return stream.read(self.size)


def fields(stream: IO[bytes], span: Span, file: object) -> Iterator[tuple[int, int | Span]]:
    """Each field's number, with its value if that is a varint, and otherwise with where it lies."""
    position = span.start
    while position < span.end:
        stream.seek(position)
        number, wire_type = divmod(read_varint(stream, file), 8)
        if number == 0 or wire_type not in (0, 1, 2, 5):
            raise damaged(file, f"it is damaged at byte {position:,}, or no protocol buffer")
        value = read_varint(stream, file) if wire_type in (0, 2) else 8 if wire_type == 1 else 4
        start = stream.tell()
        position = start if wire_type == 0 else start + value
        if position > span.end:
            raise damaged(
                file, f"it is cut short: a field ends at {position:,}, after {span.end:,}"
            )
        yield number, value if wire_type == 0 else Span(start, position)
