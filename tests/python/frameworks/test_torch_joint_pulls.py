"""The layers in one call of a module share a pull, which must change no result."""

import copy
import gc
import threading
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from embank import InvalidArgumentError, _native
from embank.torch import convert
from embank.torch._joint_pulls import MOST_MISSES, PAUSE
from embank.torch._prefetch import prefetches_of

ROWS, DIM = 20, 3
ONE = torch.ones(1, requires_grad=True)


@pytest.fixture
def store(embedded_store):
    return embedded_store


class Model(nn.Module):
    """`between` runs after the first layer, and gives the ids of the second."""

    def __init__(self, between=lambda model, ids: ids[:, 1]):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Embedding(ROWS, DIM), nn.Embedding(ROWS, DIM)
        self.bags, self.between = nn.EmbeddingBag(ROWS, DIM, mode="sum"), between

    def forward(self, ids, *, more):
        rows = [self.first(ids[:, 0]), self.second(self.between(self, ids))]
        return torch.cat([*rows, self.bags(*more["bags"]), self.first(ids[:, 2])], 1)


def call(model, seed=0, size=4):
    random = torch.Generator().manual_seed(seed)
    ids = torch.randint(ROWS, (size, 3), generator=random)
    flat = torch.randint(ROWS, (size + seed,), generator=random)
    weights = torch.rand(len(flat), generator=random)
    return model(ids, more={"bags": (flat, torch.arange(size), weights)})


def pair(store, *between):
    plain = Model(*between)
    return convert(copy.deepcopy(plain), store), plain


def pulls_in(store, action):
    with mock.patch.object(store, "_pull_for_layers", wraps=store._pull_for_layers) as pull:
        action()
    return pull.call_count


def assert_alike(ours, plain, *arguments):
    torch.testing.assert_close(call(ours, *arguments), call(plain, *arguments))


def test_from_its_second_call_a_model_makes_one_pull_at_any_batch_size(shared_store):
    models = pair(shared_store)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in models]

    def step(seed):
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            call(model, seed, 4 + seed % 3).square().sum().backward()
            optimizer.step()

    assert [pulls_in(shared_store, lambda seed=seed: step(seed)) for seed in range(4)] == [
        4,
        1,
        1,
        1,
    ]
    assert_alike(*models)


def test_a_module_that_gets_computed_ids_still_makes_one_pull(store):
    ours, _ = pair(store)

    class Outer(nn.Module):
        def forward(self, seed):
            return call(ours, seed)

    outer = Outer()
    assert [pulls_in(store, lambda: outer(1)) for _ in range(2)] == [4, 1]


def test_a_wrong_guess_is_not_used_and_soon_not_made(store):
    columns = iter([1, 1, 2, 2] * 50)  # Each is for both models.
    ours, plain = pair(store, lambda _, ids: ids[:, next(columns)])
    for seed in range(1 + MOST_MISSES):
        assert_alike(ours, plain, seed)
    assert_alike(ours, plain)
    with mock.patch.object(store, "_pull_for_layers", wraps=store._pull_for_layers) as pull:
        assert_alike(ours, plain)
    assert [len(each.args[0]) for each in pull.call_args_list] == [3, 1]
    ours.between = lambda _, ids: ids[:, 1]
    assert [pulls_in(store, lambda: call(ours)) for _ in range(PAUSE + 2)][-1] == 1


def test_a_guess_that_the_store_refuses_is_no_error(store):
    ours, plain = pair(store)
    call(ours)
    ours.between = plain.between = lambda _, ids: ids[:, 1] % ROWS
    ids, bags = torch.tensor([[1, ROWS + 2, 3]]), {"bags": [torch.tensor([[4]]), None, None]}
    torch.testing.assert_close(ours(ids, more=bags), plain(ids, more=bags))


@pytest.mark.parametrize("edit", ["rows", "ids"])
def test_an_edit_between_two_layers_is_seen(store, edit):
    def between(model, ids):
        if edit == "rows":
            model.second.weight.data.add_(1)
        else:
            ids[:, 1:].fill_(7)
        return ids[:, 1]

    ours, plain = pair(store, between)
    for seed in range(3):
        assert_alike(ours, plain, seed)


@pytest.mark.parametrize("bad", [None, torch.ones(4), "ids"])
def test_a_refused_call_leaves_later_ones_as_they_were(store, bad):
    (ours, plain), ids = towers(store)
    ours.read = lambda index, layer, ids: layer(bad if index == 3 else ids)
    with pytest.raises(InvalidArgumentError):
        ours(ids)
    ours.read = plain.read
    torch.testing.assert_close(ours(ids), plain(ids))
    assert pulls_in(store, lambda: ours(ids)) == 1


def test_a_layer_that_has_prefetched_is_not_pulled_for_again(store):
    (ours, _), ids = towers(store)
    for _ in range(2 * MOST_MISSES):
        ours.layers[2].prefetch(ids[2])
        prefetches_of(store).settle()
        with mock.patch.object(store, "_pull_for_layers", wraps=store._pull_for_layers) as pull:
            ours(ids)
        assert [len(each.args[0]) for each in pull.call_args_list] == [3]


@pytest.mark.parametrize("setting", [{"mode": "mean"}, {"padding_idx": 3}])
def test_a_setting_that_changes_between_two_layers_is_seen(store, setting):
    def between(model, ids):
        for name, value in setting.items():
            setattr(model.bags, name, value)
        return ids[:, 1]

    models, ids = pair(store), torch.arange(6).view(2, 3)
    for model in models:
        model(ids, more={"bags": [ids]})
        model.between = between
    torch.testing.assert_close(*(model(ids, more={"bags": [ids]}) for model in models))


def test_rows_do_not_outlive_a_call_that_is_interrupted(serve, connect):
    node = serve()
    ours, _ = pair(connect(node))
    call(ours)
    seen = []

    def interrupt(_, ids):
        seen.append(ids[:, 1])
        raise KeyboardInterrupt

    ours.between = interrupt
    with pytest.raises(KeyboardInterrupt) as raised:  # Its traceback keeps the call's frames.
        call(ours)
    connect(node).table("second").assign(range(ROWS), torch.full((ROWS, DIM), 5.0))
    assert ours.second(seen[0]).unique().tolist() == [5]
    assert raised.traceback


def test_it_keeps_neither_inputs_nor_the_model(store):
    inputs = []
    ours, _ = pair(store, lambda _, ids: inputs.append(weakref.ref(ids)) or ids[:, 1])
    with torch.no_grad():
        call(ours), call(ours)
    assert [each() for each in inputs] == [None, None]
    model, layer = weakref.ref(ours), weakref.ref(ours.second)
    del ours
    gc.collect()
    assert (model(), layer()) == (None, None)


def test_threads_get_their_own_rows(store):
    ours, plain = pair(store)
    call(ours)
    barrier, results = threading.Barrier(2, timeout=60), {}
    ours.between = lambda _, ids: (barrier.wait(), ids[:, 1])[1]
    other = threading.Thread(target=lambda: results.update(other=call(ours, 1)))
    other.start()
    own = call(ours, 2)
    other.join()
    torch.testing.assert_close([results["other"], own], [call(plain, 1), call(plain, 2)])


def test_a_guess_leaves_no_trace_in_a_checkpointed_pass(store):
    models, gradients = pair(store), []
    for model in models:
        model.bags.padding_idx = 0
        ids, weights = torch.arange(6).view(2, 3), torch.ones(2, 3, requires_grad=True)
        more = {"bags": (ids, None, weights)}
        checkpoint(model, ids, more=more, use_reentrant=False).square().sum().backward()
        gradients.append(weights.grad)
    torch.testing.assert_close(*gradients)


def test_a_compiled_model_gives_the_same_rows(store):
    ours, plain = pair(store)
    compiled = torch.compile(ours, backend="eager")
    for seed in [0, 0, 1]:
        assert_alike(compiled, plain, seed)
    assert pulls_in(store, lambda: call(compiled)) == 1


def test_layers_on_two_stores_make_a_pull_on_each(serve, connect):
    plain, node = Model(), serve()
    store = connect(node)
    with connect(node) as other:
        ours = convert(convert(copy.deepcopy(plain), store, exclude=["second", "bags"]), other)
        call(ours)
        assert [pulls_in(each, lambda: assert_alike(ours, plain)) for each in (store, other)] == [
            1,
            1,
        ]


class Towers(nn.Module):
    """`read` calls each layer, and may leave one out."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Embedding(ROWS, DIM) for _ in range(4))
        self.read = lambda _, layer, ids: layer(ids)

    def forward(self, ids):
        return [self.read(index, layer, ids[index]) for index, layer in enumerate(self.layers)]


def towers(store):
    """A converted model whose layers share a pull, and a plain one."""
    plain = Towers()
    ours = convert(copy.deepcopy(plain), store)
    ids = torch.arange(12).view(4, 3) % 5
    ours(ids)
    assert pulls_in(store, lambda: ours(ids)) == 1
    return (ours, plain), ids


def gradients(model):
    weights = [layer.weight for layer in model.layers]
    return [None if each.grad is None else each.grad.tolist() for each in weights]


def test_the_layers_gradients_are_summed_in_one_call(store):
    (ours, _), ids = towers(store)
    with mock.patch.object(_native, "sum_ahead", wraps=_native.sum_ahead) as summing:
        torch.cat(ours(ids)).sum().backward()
    assert [len(each.args[0]) for each in summing.call_args_list] == [4]


def test_a_backward_pass_through_one_layer_runs_no_hook_of_another(store):
    models, ids = towers(store)
    seen = [[], []]
    for model, events in zip(models, seen, strict=True):
        outputs = model(ids)
        for index, (layer, output) in enumerate(zip(model.layers, outputs, strict=True)):
            output.register_hook(lambda rows, i=index, e=events: e.append(i) or rows * (i + 2))
            layer.weight.register_post_accumulate_grad_hook(
                lambda _, i=index, e=events: e.append(f"weight {i}")
            )
        for index in (2, 0):
            outputs[index].mul_(3).sum().backward()
            events.append(gradients(model))
    assert seen[0] == seen[1]


def without_gradient(layer, ids):
    with torch.no_grad():
        return layer(ids)


def padded(layer, ids):
    layer.padding_idx = 1
    return layer(ids)


@pytest.mark.parametrize(
    "odd",
    [
        without_gradient,
        padded,
        lambda layer, ids: layer.requires_grad_(False)(ids),
        lambda layer, ids: layer.double()(ids),
        lambda layer, ids: layer(ids + 1),
        lambda layer, ids: torch.zeros(3, DIM),
        lambda layer, ids: checkpoint(lambda x: layer(ids) * x, ONE, use_reentrant=True),
    ],
)
def test_a_layer_that_is_called_otherwise_than_was_guessed_trains_as_in_torch(store, odd):
    models, ids = towers(store)
    results = []
    for model in models:
        model.read = lambda index, layer, ids: odd(layer, ids) if index == 2 else layer(ids)
        outputs = model(ids)
        torch.cat(outputs).sum().backward()
        results.append(([(each.dtype, each.requires_grad) for each in outputs], gradients(model)))
    assert results[0] == results[1]


class Fields(dict):
    def __init__(self, **fields):
        super().__init__(**fields)
        self.__dict__ = self


class Settings:
    def __getattr__(self, name):
        return {}[name]


@pytest.mark.parametrize(
    "make", [lambda: Fields(values=ONE), Settings, lambda: torch._efficientzerotensor(2)]
)
def test_a_model_may_take_any_other_argument(store, make):
    ours, plain = pair(store)
    ids, more = torch.arange(6).view(2, 3), {"bags": [torch.tensor([[4], [5]])], "other": make()}
    for _ in range(2):
        torch.testing.assert_close(ours(ids, more=more), plain(ids, more=more))
