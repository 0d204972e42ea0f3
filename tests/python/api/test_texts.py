"""Ids for texts, from every kind of container."""

import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import embank
from support import run_python

# Code points on both sides of each length of UTF-8, and sizes around Arrow's inline limit of 12.
TEXTS = ["", "a", "users", "a\0b", "x" * 12, "y" * 13, "z" * 300, "users", "\x7f\x80", "naïve"]
TEXTS += ["\u07ff\u0800", "映画", "\uffff\U00010000", "a long text with \U0010ffff in it", "a"]
ENCODED = [text.encode() for text in TEXTS]
ARROW_TYPES = ["string", "large_string", "string_view", "binary", "large_binary", "binary_view"]
CODES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


class OnlyStream:
    """What polars offers."""

    def __init__(self, texts):
        self.__arrow_c_stream__ = pa.chunked_array([texts], pa.string_view()).__arrow_c_stream__


def in_chunks(texts):
    return pa.chunked_array([texts[:3], [], texts[3:]], pa.string())


def coded(texts, code="int32"):
    return pa.array(texts).dictionary_encode().cast(pa.dictionary(code, pa.string()))


WITH_NULLS = {
    "list": list,
    "tuple": tuple,
    "iterator": iter,
    "objects": lambda texts: np.array(texts, object),
    "StringDType": lambda texts: np.array(texts, np.dtypes.StringDType(na_object=None)),
    **{
        f"{kind.__name__} {dtype}": lambda texts, kind=kind, dtype=dtype: kind(texts, dtype=dtype)
        for kind in (pd.Series, pd.Index, pd.array)
        for dtype in (object, "string[python]", "string[pyarrow]", "category")
    },
    "ArrowDtype": lambda texts: pd.Series(texts, dtype=pd.ArrowDtype(pa.string())),
    **{kind: lambda texts, kind=kind: pa.array(texts, kind) for kind in ARROW_TYPES},
    **{f"dictionary {code}": lambda texts, code=code: coded(texts, code) for code in CODES},
    "null in the dictionary": lambda texts: pa.array(texts).dictionary_encode("encode"),
    "chunked": in_chunks,
    "chunked dictionaries": lambda texts: pa.chunked_array([coded(texts[:3]), coded(texts[3:])]),
    "stream": OnlyStream,
}
CONTAINERS = WITH_NULLS | {
    "U": np.array,
    "big-endian U": lambda texts: np.array(texts, ">U301"),
    "S": lambda texts: np.array([text.encode() for text in texts]),
}


def test_ids_are_the_xxh3_of_the_utf8():
    assert embank.hash_ids("users").tolist() == 5541857840182343273
    assert embank.hash_ids([b"", "users"]).tolist() == [0x2D06800538D394C2, 5541857840182343273]
    lone = ["\ud800", "a\udfff\U0001f600"]
    expected = embank.hash_ids([text.encode(errors="surrogatepass") for text in lone]).tolist()
    assert embank.hash_ids(lone).tolist() == embank.hash_ids(np.array(lone)).tolist() == expected


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_and_slice_gives_the_same_ids(container):
    expected = embank.hash_ids(ENCODED)
    texts = CONTAINERS[container](TEXTS)
    ids = embank.hash_ids(texts)
    assert (ids.dtype, ids.tolist()) == (np.int64, expected.tolist())
    ids[:] = 0
    if hasattr(texts, "__getitem__"):
        for part in (slice(1, None), slice(9, 12), slice(4, 4)):
            assert embank.hash_ids(texts[part]).tolist() == expected[part].tolist()


@pytest.mark.parametrize("container", WITH_NULLS)
def test_a_null_is_refused_with_its_position(container):
    texts = WITH_NULLS[container]([*TEXTS[:9], None, *TEXTS[9:]])
    with pytest.raises(embank.InvalidArgumentError, match=r"str or bytes, not .* at position 9$"):
        embank.hash_ids(texts)
    if hasattr(texts, "__getitem__"):
        assert embank.hash_ids(texts[10:]).tolist() == embank.hash_ids(ENCODED[9:]).tolist()
        with pytest.raises(embank.InvalidArgumentError, match=r"at position 2$"):
            embank.hash_ids(texts[7:])


@pytest.mark.parametrize("dtype", [object, "U", "T"])
def test_the_shape_stays(dtype):
    grid = np.array(TEXTS, dtype).reshape(3, 5)
    expected = embank.hash_ids(ENCODED).reshape(3, 5)
    assert embank.hash_ids(grid.T).tolist() == expected.T.tolist()
    assert embank.hash_ids(grid[::-1, ::2]).tolist() == expected[::-1, ::2].tolist()
    assert embank.hash_ids(grid.tolist()).tolist() == expected.tolist()
    assert embank.hash_ids(pd.DataFrame(grid.tolist())).tolist() == expected.tolist()
    assert embank.hash_ids(grid[0, 2, ...]).tolist() == expected[0, 2]


def test_binaries_of_a_fixed_size_keep_their_zeros():
    keys = [b"ab\0", b"\0\0\0", b"xyz"]
    assert embank.hash_ids(pa.array(keys, pa.binary(3))[1:]).tolist() == [
        *embank.hash_ids(keys[1:])
    ]


def test_an_unused_category_need_not_be_a_text():
    column = pd.Categorical(["a", "a", "a"], categories=[7, "a"])
    assert embank.hash_ids(column).tolist() == embank.hash_ids(["a"] * 3).tolist()


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (7, "not 7"),
        (["a", ["b"]], r"not \['b'\] at position 1"),
        (np.arange(3), "not 0"),
        (pa.array([1.5]), "not 1.5"),
        (pd.Categorical([4]), "not 4"),
        (np.ma.array(["a", "b"], mask=[False, True]), "masked"),
        (pa.DictionaryArray.from_arrays([0, 1], ["a"], safe=False), "outside its dictionary"),
    ],
    ids=range(7),
)
def test_other_values_are_refused(value, problem):
    with pytest.raises(embank.InvalidArgumentError, match=problem):
        embank.hash_ids(value)


def test_hash_ids_tells_strings_apart():
    strings = [f"user{i}" for i in range(50_000)] + ["", " ", "a", "A", "a\0", "a\0b", "映画"]
    ids = embank.hash_ids(strings)
    assert (ids.dtype, ids.shape) == (np.int64, (len(strings),))
    assert len(np.unique(ids)) == len(strings)
    bits = np.unpackbits(ids.view(np.uint8)).reshape(-1, 64)
    np.testing.assert_allclose(bits.mean(axis=0), 0.5, atol=0.02)


def test_hash_ids_depends_on_the_text_alone():
    strings = ["alice", "a much longer name", "映画"]
    ids = embank.hash_ids(strings).tolist()
    assert embank.hash_ids(strings[::-1]).tolist() == ids[::-1]
    assert embank.hash_ids(np.array(strings)).tolist() == ids
    assert embank.hash_ids(np.array(strings, object)).tolist() == ids
    script = f"import embank; print(embank.hash_ids({strings!a}).tolist())"
    assert run_python(script, env=os.environ | {"PYTHONHASHSEED": "1"}) == str(ids)


def test_hash_ids_of_nothing():
    ids = embank.hash_ids([])
    assert (ids.dtype, ids.shape) == (np.int64, (0,))
