"""convert on a stand-in for TorchRec's EmbeddingBagCollection, for runs that lack TorchRec."""

import abc
import copy
import functools
import sys
from collections import OrderedDict
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.testing import assert_close

import embank
from checks import refused
from embank.torch import convert, to_torch
from jagged_stand_in import KeyedJaggedTensor

ROWS = 8
FEATURES = {"one": ["a", "b"], "two": ["b"]}
IDS = torch.tensor([3, 1, 3, 0, 7, 7])
# The key "a" has the bags [3, 1] and [], and "b" has [3] and [0].
BATCH = KeyedJaggedTensor(["a", "b", "other"], IDS, torch.tensor([2, 0, 1, 1, 1, 1]))
BAGS = {"a": (IDS[:2], torch.tensor([0, 2, 2])), "b": (IDS[2:4], torch.tensor([0, 1, 2]))}


class Collection(abc.ABC, nn.Module):
    """It has the attributes of TorchRec's class, and answers only `BATCH`."""

    def __init__(self, init_fn=None, device="cpu"):
        super().__init__()
        options = {"mode": "sum", "include_last_offset": True, "device": device}
        layers = {name: nn.EmbeddingBag(ROWS, 4, **options) for name in FEATURES}
        self.embedding_bags = nn.ModuleDict(layers)
        self._embedding_bag_configs = [SimpleNamespace(name=n, init_fn=init_fn) for n in FEATURES]
        self._feature_names = list(FEATURES.values())
        self._embedding_names, self._lengths_per_embedding = ["a", "b@one", "b@two"], [4] * 3
        self._is_weighted, self._device = False, torch.device(device)

    def forward(self, _):
        pooled = [self.embedding_bags[n](*BAGS[f]) for n, each in FEATURES.items() for f in each]
        return SimpleNamespace(values=torch.cat(pooled, 1))


@pytest.fixture(autouse=True)
def torchrec(monkeypatch):
    collections = SimpleNamespace(EmbeddingBagCollection=Collection, EmbeddingCollection=nn.GRU)
    tensors = SimpleNamespace(KeyedTensor=SimpleNamespace)
    monkeypatch.setitem(sys.modules, "torchrec.modules.embedding_modules", collections)
    monkeypatch.setitem(sys.modules, "torchrec.sparse.jagged_tensor", tensors)


@pytest.fixture
def store(embedded_store):
    return embedded_store


@pytest.mark.parametrize("exclude", [(), "embedding_bags.one"])
def test_it_trains_alike_with_one_pull_for_each_step(store, exclude):
    theirs = Collection()
    ours = convert(copy.deepcopy(theirs), store, exclude=exclude)
    with mock.patch.object(store, "_pull_for_layers", wraps=store._pull_for_layers) as pull:
        for model in ours, theirs:
            optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
            for _ in range(3):
                optimizer.zero_grad()
                model(BATCH).values.sin().sum().backward()
                optimizer.step()
    assert pull.call_count == 3
    plain = to_torch(ours)
    assert type(plain) is Collection
    assert_close(plain.state_dict(), theirs.state_dict())


class Combined(torch.optim.Optimizer):
    """Like TorchRec's CombinedOptimizer, it skips torch's constructor and steps another."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, inner.state
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = (
            OrderedDict(),
            OrderedDict(),
        )
        self._patch_step_function()

    def step(self, closure=None):
        self.inner.step(closure=closure)


def test_a_combined_optimizer(store):
    theirs = Collection()
    ours = convert(copy.deepcopy(theirs), store)
    for model in ours, theirs:
        model(BATCH).values.sum().backward()
        Combined(torch.optim.SGD(model.parameters(), lr=0.1)).step()
    assert_close(to_torch(ours).state_dict(), theirs.state_dict())


@pytest.mark.parametrize("converted_first", [False, True])
def test_an_optimizer_in_backward(store, converted_first):
    theirs = Collection()
    ours = convert(copy.deepcopy(theirs), store) if converted_first else copy.deepcopy(theirs)
    for model in ours, theirs:
        _apply_optimizer_in_backward(torch.optim.Adagrad, model.parameters(), {"lr": 0.1})
    if not converted_first:
        convert(ours, store)
    for model in 3 * [ours, theirs]:
        model(BATCH).values.sin().sum().backward()
    assert_close(to_torch(ours).state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("init_fn", "initializer"),
    [
        (functools.partial(nn.init.uniform_, a=-1, b=2), embank.Uniform(-1, 2)),
        (lambda weight: weight.data.zero_().normal_(std=0.5), embank.Normal(0, 0.5)),
        (nn.init.xavier_uniform_, embank.Uniform(-(0.5**0.5), 0.5**0.5)),
        (nn.init.ones_, embank.Constant(1)),
        (nn.init.zeros_, embank.Zeros()),
        (nn.init.trunc_normal_, embank.TruncatedNormal(0, 1)),
        (functools.partial(nn.init.trunc_normal_, std=0.25), embank.Normal(0, 0.25)),
    ],
)
def test_a_meta_table_starts_as_its_init_fn_says(store, init_fn, initializer):
    convert(Collection(init_fn, "meta"), store)
    found = store.table("embedding_bags.one").spec.initializer
    assert type(found) is type(initializer)
    assert vars(found) == pytest.approx(vars(initializer))


@pytest.mark.parametrize(
    "init_fn",
    [
        nn.init.eye_,
        lambda weight: weight.normal_()[0].zero_(),
        lambda weight: weight.normal_().abs_(),
        lambda weight: weight.copy_(torch.from_numpy(weight.numpy())),
        functools.partial(nn.init.trunc_normal_, a=0),
    ],
)
def test_any_other_init_fn_needs_an_initializer(store, init_fn):
    model = Collection(init_fn, "meta")
    with refused(store, match="initializer="):
        convert(model, store)
    assert not convert(model, store, initializer=embank.Zeros())(BATCH).values.any()
