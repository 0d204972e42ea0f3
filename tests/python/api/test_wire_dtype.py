"""With a 16-bit `wire_dtype`, pulled rows and summed gradients are rounded, and nothing else."""

import pickle

import numpy as np
import pytest
import torch

import embank
from checks import assert_same_bits, exact_table, noise, ones, refused

HALVES = ["float16", "bfloat16"]


def rounded(values, dtype):
    return torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()


@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("dtype", HALVES)
def test_what_is_rounded(serve, new_cluster, connect, dtype, nodes):
    store = connect(serve() if nodes == 1 else new_cluster(nodes), wire_dtype=dtype)
    for dim, count in (3, 7), (64, 5000):
        table = exact_table(store, str(dim), dim, admit_after=2)
        ids, rows = np.arange(count), noise(0, count, dim)
        table.assign(ids, rows)
        assert_same_bits(table.retrieve(ids).rows, rows)
        assert_same_bits(table.pull(ids), rounded(rows, dtype))
        assert_same_bits(table.pull([1, 1], out=ones(2, dim)), rounded(rows[[1, 1]], dtype))

        grads = noise(1, 2 * count, dim)
        table.push(np.tile(~ids, 2), grads)
        sums = rounded(grads[:count] + grads[count:], dtype)
        np.testing.assert_array_equal(table.retrieve(~ids).rows, -sums)
    store.init_dense({"w": np.zeros(5)}, optimizer=embank.SGD(lr=1))
    store.push(dense={"w": noise(2, 5)})
    assert_same_bits(store.pull_dense()["w"], -noise(2, 5))


def test_half_the_bytes_travel(serve, connect, proxy_for):
    node, sent = serve(), {}
    for dtype in "float32", torch.bfloat16:
        proxy = proxy_for(node)
        table = exact_table(connect(proxy, wire_dtype=dtype), dim=256)
        table.push(np.arange(2000), table.pull(np.arange(2000)))
        sent[dtype] = proxy.carried
    assert 0.49 < sent[torch.bfloat16] / sent["float32"] < 0.52


def test_calls_larger_than_a_message(serve, connect):
    table = exact_table(connect(serve(), wire_dtype="float16"), dim=1025, admit_after=2)
    ids = np.arange(10_001)
    table.push(np.concatenate([ids, ids[::2]]), ones(15_002, 1025))
    assert (table.pull(ids) == np.where(ids % 2, 0, -2)[:, None]).all()


def test_what_does_not_fit_is_an_error(serve, connect):
    store = connect(serve(), wire_dtype="float16")
    table = exact_table(store)
    table.assign([8], [[1, 70_000]])
    with refused(store, match=r"gradient for id 5 holds 80000.*float16"):
        table.push([4, 5, 5], [[1, 1], [1, 40_000], [1, 40_000]])
    with refused(store, match=r"row for id 8 holds 70000.*float16"):
        table.pull([7, 8])
    for lowest in range(10, 20):
        with refused(store, match=f"gradient for id {lowest} holds 70000"):
            table.push(np.arange(30, lowest - 1, -1), 70_000 * ones(31 - lowest, 2))


def test_the_choice_survives_pickling(serve, connect):
    table = exact_table(connect(serve(), wire_dtype=np.float16))
    table.assign([0], [[0.1, 0.1]])
    assert pickle.loads(pickle.dumps(table)).pull([0])[0, 0] == np.float16(0.1)


@pytest.mark.parametrize("dtype", ["int8", "", None, 16])
def test_an_unknown_type_is_refused(serve, dtype):
    with pytest.raises(embank.InvalidArgumentError, match="wire_dtype"):
        embank.connect(serve().address, wire_dtype=dtype)
