"""EmbeddingCollection and sequence features, against torch.nn."""

import copy
import pickle
import random
from unittest import mock

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import embank
from checks import refused
from embank.torch import Embedding, EmbeddingCollection, Feature, Optimizer
from jagged_stand_in import JaggedTensor, KeyedJaggedTensor
from layer_checks import ALL, DIM, IDS, ROWS, STARTS, assert_trains_like, build

SGD = embank.SGD(lr=0.5)
OFFSETS = torch.tensor([0, 3, 3, 4, 8])
WEIGHTS = torch.tensor([1, 3, 2, 1, 0.5, 2, 1, 4])


@pytest.fixture(params=["stand-in", "torchrec"])
def keyed(request):
    if request.param == "stand-in":
        return KeyedJaggedTensor
    return pytest.importorskip("torchrec.sparse.jagged_tensor").KeyedJaggedTensor


def weights_of(collection):
    tables = collection.tables.items()
    return {name: torch.from_numpy(table.pull(ALL)).requires_grad_() for name, table in tables}


def assert_serves(collection, inputs, reference):
    """`reference(weights by table)` gives the same outputs and the same update."""
    weights, optimizer = weights_of(collection), Optimizer(collection)
    got, expected = collection(inputs), reference(weights)
    assert list(got) == list(expected)
    assert_close(got, expected)
    generator = torch.Generator().manual_seed(0)
    gradients = [torch.randn(rows.shape, generator=generator) for rows in got.values()]
    for outputs in got, expected:
        sum(
            (rows * g).sum() for rows, g in zip(outputs.values(), gradients, strict=True)
        ).backward()
    optimizer.step()
    moved = {name: w if w.grad is None else w - 0.5 * w.grad for name, w in weights.items()}
    assert_close(weights_of(collection), moved)


def by_hand(weight, feature, bags, weights):
    """A feature's output, from bags that are lists of ids."""
    outputs = []
    for ids, shares in zip(bags, weights, strict=True):
        ids = torch.tensor(ids, dtype=torch.int64)
        real = ids != (-1 if feature.padding_idx is None else feature.padding_idx)
        shares = torch.tensor(shares) * real
        rows = weight[ids] * shares[:, None]
        if length := feature.max_sequence_length:
            outputs.append(functional.pad(rows, (0, 0, 0, length))[None, :length])
        elif feature.mode == "none":
            outputs.append(rows)
        else:
            divisor = {"sum": 1, "mean": shares.sum(), "sqrtn": shares.norm()}[feature.mode]
            outputs.append(rows.sum(0, keepdim=True) / (divisor or 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("seed", range(12))
def test_random_features_on_shared_tables(shared_store, seed):
    chance = random.Random(seed)
    features, inputs, given = {}, {}, {}
    for name in "abcdef":
        mode = chance.choice(["sum", "mean", "sqrtn", "none", None])
        length = None if mode else chance.randint(1, 4)
        features[name] = Feature(chance.choice("xy"), mode, chance.choice([None, 2]), length)
        bags = [chance.choices(range(5), k=chance.randint(0, 5)) for _ in range(4)]
        weighted = mode not in (None, "none") and chance.random() < 0.5
        weights = [[chance.uniform(0.5, 2) if weighted else 1.0 for _ in bag] for bag in bags]
        offsets = np.cumsum([0, *map(len, bags)])
        flat = [[each for bag in nested for each in bag] for nested in (bags, weights)]
        inputs[name] = embank.Bags(flat[0], offsets, flat[1] if weighted else None)
        given[name] = features[name], bags, weights
    collection = EmbeddingCollection(shared_store, {"x": 3, "y": 5}, features, optimizer=SGD)
    assert_serves(
        collection,
        inputs,
        lambda w: {name: by_hand(w[each[0].table], *each) for name, each in given.items()},
    )


def test_a_step_is_one_pull_and_one_push(shared_store):
    features = {"a": "x", "b": Feature("x", "sum"), "c": Feature("y", max_sequence_length=2)}
    collection = EmbeddingCollection(shared_store, {"x": 3, "y": 5}, features)
    optimizer, version = Optimizer(collection), shared_store.version
    with mock.patch.object(
        shared_store, "_pull_for_layers", wraps=shared_store._pull_for_layers
    ) as pull:
        outputs = collection(dict.fromkeys("cba", IDS.view(2, 4)))
    sum(rows.sum() for rows in outputs.values()).backward()
    optimizer.step()
    shapes = [(name, rows.shape) for name, rows in outputs.items()]
    assert shapes == [("a", (2, 4, 3)), ("b", (2, 3)), ("c", (2, 2, 5))]
    assert (pull.call_count, shared_store.version) == (1, version + 1)


def test_every_form_of_bags_gives_the_same(shared_store):
    features = {"open": "t", "closed": Feature("t", include_last_offset=True)}
    collection = EmbeddingCollection(
        shared_store, {"t": DIM}, features, optimizer=SGD, combiner="sum"
    )
    nested = torch.nested.nested_tensor_from_jagged(IDS, OFFSETS)
    for name, value, weights in [
        ("open", embank.Bags(IDS.numpy(), OFFSETS.tolist()), None),
        ("open", (IDS, OFFSETS[:-1]), None),
        ("open", [IDS.int(), OFFSETS[:-1].int(), WEIGHTS], WEIGHTS),
        ("closed", (IDS, OFFSETS, WEIGHTS), WEIGHTS),
        ("open", JaggedTensor(IDS, OFFSETS.diff().int(), WEIGHTS), WEIGHTS),
        ("open", nested, None),
    ]:

        def reference(w, name=name, weights=weights):
            options = {"mode": "sum", "per_sample_weights": weights}
            return {name: functional.embedding_bag(IDS, w["t"], OFFSETS[:-1], **options)}

        assert_serves(collection, {name: value}, reference)


def test_plain_ids_are_pooled_only_on_request(shared_store):
    features = {"rows": "t", "bags": Feature("t", "mean", padding_idx=-1)}
    tables = {"t": {"dim": DIM, "vocabulary_size": ROWS}}
    collection = EmbeddingCollection(shared_store, tables, features, optimizer=SGD)
    for ids in ALL, ALL.view(3, 4).T, ALL[:0], [5, 11]:

        def reference(w, ids=ids):
            ids = torch.as_tensor(ids)
            lines = ids.view(-1, 1) if ids.ndim == 1 else ids
            bags = functional.embedding_bag(lines, w["t"], padding_idx=ROWS - 1)
            return {"rows": w["t"][ids], "bags": bags}

        assert_serves(collection, {"rows": ids, "bags": ids}, reference)


def test_learned_weights_get_their_gradient(shared_store):
    collection = EmbeddingCollection(shared_store, {"t": DIM}, optimizer=SGD, combiner="sum")
    ours, theirs = (WEIGHTS.clone().requires_grad_() for _ in range(2))
    assert_serves(
        collection,
        {"t": (IDS, STARTS, ours)},
        lambda w: {
            "t": functional.embedding_bag(
                IDS, w["t"], STARTS, mode="sum", per_sample_weights=theirs
            )
        },
    )
    assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("weighted", [False, True])
def test_a_keyed_jagged_tensor(shared_store, keyed, weighted):
    features = {"s": Feature("t", max_sequence_length=2), "p": Feature("t", "mean"), "absent": "t"}
    collection = EmbeddingCollection(shared_store, {"t": DIM}, features, optimizer=SGD)
    lengths = torch.tensor([2, 0, 1, 1, 3, 1], dtype=torch.int32)
    batch = keyed(
        ["p", "foreign", "s"], IDS, lengths=lengths, weights=WEIGHTS if weighted else None
    )
    shares = [[1.0, 3.0 if weighted else 1.0], []]
    assert_serves(
        collection,
        batch,
        lambda w: {
            "s": by_hand(w["t"], features["s"], [[7, 7, 2], [0]], [[1.0] * 3, [1.0]]),
            "p": by_hand(w["t"], features["p"], [[3, 1], []], shares),
        },
    )


def test_a_keyed_jagged_tensor_with_each_bag_sent_once(shared_store, keyed):
    collection = EmbeddingCollection(shared_store, {"a": DIM, "b": 2}, optimizer=SGD)
    batch = keyed(
        ["a", "b"],
        IDS,
        lengths=torch.tensor([2, 1, 5]),
        stride_per_key_per_rank=[[2], [1]],
        inverse_indices=(["b", "a"], torch.tensor([[0, 0, 0], [1, 0, 1]])),
    )
    assert_serves(
        collection,
        batch,
        lambda w: {
            "a": torch.stack([w["a"][3], w["a"][IDS[:2]].mean(0), w["a"][3]]),
            "b": w["b"][IDS[3:]].mean(0).expand(3, 2),
        },
    )


def test_an_output_that_the_loss_ignores_takes_no_step(shared_store):
    rule = embank.SGD(lr=0.5, weight_decay=0.5)
    collection = EmbeddingCollection(shared_store, {"a": DIM, "b": DIM}, optimizer=rule)
    optimizer = Optimizer(collection)
    collection({"a": IDS, "b": IDS})["a"].mul_(2).sum().backward()
    optimizer.step()
    assert [(len(table), table.steps) for table in collection.tables.values()] == [(5, 1), (0, 0)]


def test_a_table_shared_with_another_layer_takes_one_update(shared_store):
    rule = embank.Adagrad(lr=1)
    tables = {"a": {"dim": 1, "optimizer": rule}, "b": 1}
    collection = EmbeddingCollection(shared_store, tables, initializer=embank.Zeros()).double()
    layer = Embedding(shared_store, "a", 1, optimizer=rule, initializer=embank.Zeros())
    optimizer = Optimizer([collection, layer])
    (collection({"a": ALL})["a"] + layer(ALL)).sum().backward()
    optimizer.step()
    assert_close(collection({"a": ALL})["a"], -torch.ones(ROWS, 1, dtype=torch.float64))
    assert [group["lr"] for group in optimizer.param_groups] == [1, 0.01]


def test_a_collection_holds_no_numbers_and_can_be_copied(shared_node):
    with embank.connect(shared_node.address) as store:
        collection = EmbeddingCollection(store, {"copied": DIM}, optimizer=SGD)
        assert [each.numel() for each in (*collection.parameters(), *collection.buffers())] == [0]
        for clone in copy.deepcopy(collection), pickle.loads(pickle.dumps(collection)):
            assert_serves(clone, {"copied": IDS}, lambda w: {"copied": w["copied"][IDS]})
        clone.store.close()


def test_bad_declarations_create_nothing(shared_store):
    for tables, features, cause in [
        ([("t", 4)], None, "must be a dict"),
        ({}, None, "at least one"),
        ({"t": 4, "u": {"seed": 1}}, None, "'u'.*lack a dim"),
        ({"t": 4}, {"f": "u"}, "feature 'f'.*'u'"),
        ({"t": 4}, ["t"], "must be a dict"),
        ({"t": {"dim": 4, "vocabulary_size": 3}}, {"f": Feature("t", padding_idx=3)}, "padding"),
    ]:
        with refused(shared_store, match=cause):
            EmbeddingCollection(shared_store, tables, features)
    for options, cause in [
        ({"mode": "max"}, "'max'"),
        ({"max_sequence_length": -1}, "max_sequence_length"),
        ({"mode": "sum", "max_sequence_length": 2}, "no pooling"),
    ]:
        with refused(shared_store, match=cause):
            Feature("t", **options)


def test_bad_inputs_name_their_cause(shared_store):
    features = {"f": "t", "s": Feature("t", max_sequence_length=2), "n": Feature("t", "none")}
    collection = EmbeddingCollection(shared_store, {"t": DIM}, features, vocabulary_size=ROWS)
    for inputs, cause in [
        (IDS, "dict by feature"),
        ({}, "none of"),
        ({"g": IDS}, "no feature 'g'"),
        ({"f": IDS.float()}, "feature 'f'.*integers"),
        ({"f": [[1, 2], [3]]}, "feature 'f'"),
        ({"f": IDS + ROWS}, "vocabulary"),
        ({"f": embank.Bags(IDS, [0, 3])}, "last offset is 3"),
        ({"f": embank.Bags(IDS, OFFSETS, combiner="max")}, "max"),
        ({"f": embank.Bags(IDS, OFFSETS, WEIGHTS.clone().requires_grad_(), "max")}, "max"),
        ({"s": IDS}, "feature 's'.*without offsets"),
        ({"s": embank.Bags(IDS, [0, 5, 3, 8])}, "feature 's'.*decrease"),
        ({"s": (IDS, STARTS, WEIGHTS)}, "no weights"),
        ({"n": (IDS, STARTS, WEIGHTS)}, "no weights"),
        (KeyedJaggedTensor(["g"], IDS, torch.tensor([8])), "none of"),
        (KeyedJaggedTensor(["f"], IDS, torch.tensor([7])), "add up to 7"),
        (KeyedJaggedTensor(["f", "s"], IDS, torch.tensor([4, 2, 2])), "do not divide"),
        (KeyedJaggedTensor(["f", "f"], IDS, torch.tensor([4, 4])), "twice"),
        (KeyedJaggedTensor(["f"], IDS, torch.tensor([9, -1])), "decrease"),
    ]:
        with refused(shared_store, match=cause):
            collection(inputs)


@pytest.mark.parametrize("padding_idx", [None, 3])
@pytest.mark.parametrize("length", [1, 4, 6])
def test_an_embedding_cuts_or_pads_sequences(shared_store, length, padding_idx):
    feature = Feature("t", None, padding_idx, length)
    layer = build(Embedding, shared_store, padding_idx=padding_idx, max_sequence_length=length)

    def reference(weight, ids, offsets):
        bags = [bag.tolist() for bag in (ids if offsets is None else ids.tensor_split(offsets[1:]))]
        return by_hand(weight, feature, bags, [[1.0] * len(bag) for bag in bags])

    assert_trains_like(layer, reference, IDS, STARTS)
    assert_trains_like(layer, reference, IDS.view(2, 4), None)
    assert layer(IDS[:0], IDS[:0]).shape == (0, length, DIM)


def test_ids_that_are_cut_off_are_not_stored(shared_store):
    layer = build(Embedding, shared_store, max_sequence_length=2)
    optimizer = Optimizer(layer)
    layer(ALL.view(2, 6)).sum().backward()
    optimizer.step()
    assert ALL[layer.table.contains(ALL)].tolist() == [0, 1, 6, 7]
    with refused(shared_store, match="max_sequence_length"):
        build(Embedding, shared_store)(IDS, STARTS)
