"""Prefetching: which rows a forward pass gets, and how stale its push is."""

import itertools
import threading
from unittest import mock

import pytest
import torch

import embank
from checks import ones, refused
from data_directory import PATIENCE, settings
from embank.torch import Embedding, EmbeddingBag, Optimizer, load, save
from embank.torch._prefetch import MAX_WAITING, prefetches_of
from torch_twins import ALL, assert_alike, batches, inputs_of, twins


def counting(store, kind=Embedding):
    """A layer whose rows are minus the number of steps, and the function that takes one."""
    layer = kind(store, "t", 1, optimizer=embank.SGD(lr=1), initializer=embank.Zeros())
    optimizer = Optimizer(layer)

    def step():
        layer(ALL.view(-1, 1)).sum().backward()
        optimizer.step()

    return layer, step


def pulls_of(store):
    return mock.patch.object(store, "_pull_for_layers", wraps=store._pull_for_layers)


def prefetch(side, ids):
    if side.on_embank:
        side.model.features.prefetch(inputs_of(ids))


def test_before_the_step_it_equals_a_lookup_before_the_step(shared_store):
    sides, ids = twins(shared_store), batches(5)

    def prefetching(side):
        prefetch(side, ids[0])
        for current, following in itertools.pairwise(ids):
            prefetch(side, following)
            yield side.train(current)

    def looking_up_early(side):
        features = side.model.features
        early = features(inputs_of(ids[0]))
        for current, following in itertools.pairwise(ids):
            rows, early = early, features(inputs_of(following))
            with mock.patch.object(features, "forward", return_value=rows):
                yield side.train(current)

    assert_alike(sides, lambda side: [*(prefetching if side.on_embank else looking_up_early)(side)])


def test_after_the_step_it_changes_no_result(shared_store):
    def loop(side):
        losses = []
        for ids in batches(4):
            prefetch(side, ids)
            losses.append(side.train(ids))
        return losses

    sides = twins(shared_store)
    with pulls_of(shared_store) as pull:
        assert_alike(sides, loop)
    assert pull.call_count == 4 + 1  # The last compares the weights.


@pytest.mark.parametrize("training", [{"mode": "sync"}, {"max_staleness": 0}])
def test_where_no_staleness_is_allowed_it_changes_no_result(new_store, training):
    def loop(side):
        losses = []
        for ids, following in itertools.pairwise(batches(5)):
            prefetch(side, following)
            losses.append(side.train(ids))
        return losses

    assert_alike(twins(new_store(settings(training=training))), loop)


def test_it_runs_beside_the_caller_and_the_step_waits_for_it(shared_store):
    layer, step = counting(shared_store)
    pull, go = shared_store._pull_for_layers, threading.Event()

    def held_back(*request):
        if threading.current_thread() is not threading.main_thread():
            assert go.wait(PATIENCE)
        return pull(*request)

    with mock.patch.object(shared_store, "_pull_for_layers", held_back):
        layer.prefetch(ALL)
        threading.Timer(0.1, go.set).start()
        step()
    assert (layer(ALL).max(), layer(ALL).max()) == (0, -1)


def test_its_push_counts_from_the_version_that_it_read(new_store):
    store = new_store(settings(training={"max_staleness": 1}))
    layer, step = counting(store)
    layer.prefetch(ALL.view(-1, 1))
    prefetches_of(store).settle()
    for _ in range(2):
        layer.table.push(ALL, ones(len(ALL), 1), base_version=store.version)
    with refused(store, embank.StalePushError):
        step()
    step()
    assert layer(ALL).max() == -3


def test_it_is_dropped_by_the_second_step_of_its_table(shared_store):
    layer, step = counting(shared_store)
    other = Optimizer(Embedding(shared_store, "other", 1))
    layer.prefetch(ALL[:1])
    layer.prefetch(ALL[:2])
    step()
    other.step()
    assert layer(ALL[:1]).max() == 0
    step()
    assert layer(ALL[:2]).max() == -2


def test_only_equal_inputs_get_it(shared_store):
    layer, step = counting(shared_store, EmbeddingBag)
    ids, offsets, weights = torch.tensor([1, 2]), torch.tensor([0, 1]), torch.ones(2)
    layer.prefetch(ids, offsets, per_sample_weights=weights)
    step()
    for inputs in (ids + 1, offsets, weights), (ids, offsets * 0, weights), (ids, offsets):
        assert layer(*inputs)[1] == -1
    assert layer(ids.add_(1), offsets, weights)[1] == -1
    assert layer([1, 2], [0, 1], [1.0, 1.0])[1] == 0


def test_the_oldest_of_too_many_is_dropped(shared_store):
    layer, step = counting(shared_store)
    for count in range(1, MAX_WAITING + 2):
        layer.prefetch([0] * count)
    step()
    assert (layer([0]).max(), layer([0, 0]).max()) == (-1, 0)


def test_its_error_goes_to_the_call_that_wants_the_rows(shared_store):
    layer = Embedding(shared_store, "t", 1, vocabulary_size=5)
    layer.prefetch(ALL)
    Optimizer(layer).step()
    with refused(shared_store, match="vocabulary"):
        layer(ALL)


def test_load_drops_it(embedded):
    layer, step = counting(store := embedded.open())
    save(store, {})
    step()
    layer.prefetch(ALL)
    load(store)
    assert layer(ALL).max() == 0


@pytest.mark.parametrize("then", ["step", "forward", "save"])
def test_a_rollback_that_only_it_met_is_not_lost(served, connect, then):
    other, store = served.open(), connect(served)
    layer, step = counting(store)
    other.checkpoint()
    layer.prefetch(ALL.view(-1, 1))  # The first also asks for the store's settings.
    step()
    other.restore(force=True)
    layer.prefetch(ALL)
    calls = {
        "step": Optimizer(layer).step,
        "forward": lambda: layer(ALL),
        "save": lambda: save(store, {}),
    }
    with pytest.raises(embank.RolledBackError):
        calls[then]()
    step()
    assert layer(ALL).max() == -1
