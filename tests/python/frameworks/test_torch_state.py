"""A `state_dict` loads only onto the rows that it goes with."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn

import embank
import embank.torch
from embank.torch import Embedding, EmbeddingCollection, convert

IDS = torch.tensor([1, 2])
OTHER_ROWS = r"other rows than those now in table 't'.*embank\.torch\.save"


class Model(nn.Module):
    def __init__(self, store, **options):
        super().__init__()
        self.first = nn.Linear(1, 1)  # torch loads it before it reaches the table.
        self.table = Embedding(store, "t", 2, **options)

    def forward(self, ids):
        return self.table(ids) * self.first(torch.ones(1))


def trainer(store, **options):
    model = Model(store, **options)
    return model, torch.optim.Adagrad(model.parameters(), lr=0.5)


def step(model, optimizer):
    optimizer.zero_grad()
    model(IDS).sum().backward()
    optimizer.step()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("options", [{}, {"vocabulary_size": 4}])
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_loads_until_the_rows_change(shared_store, options, assign):
    model, optimizer = trainer(shared_store, **options)
    step(model, optimizer)
    state = through_a_file(model.state_dict())
    assert list(state) == ["first.weight", "first.bias", "table.weight"]
    again = Model(shared_store, **options)
    assert again.load_state_dict(state, assign=assign) == ([], [])
    assert torch.equal(again(IDS), model(IDS))
    assert list(again.state_dict()) == list(state)

    step(model, optimizer)
    trained = model(IDS)
    with pytest.raises(embank.Error, match=OTHER_ROWS + ".*strict=False"):
        model.load_state_dict(state, assign=assign)
    assert torch.equal(model(IDS), trained)
    assert model.load_state_dict(state, False, assign) == ([], [])
    assert torch.equal(model.first.weight, state["first.weight"])


def test_a_new_store_takes_only_a_state_of_rows_that_it_has(embedded_store):
    def build(store):
        frozen = Embedding.from_pretrained(store, "frozen", torch.arange(8.0).view(4, 2))
        return nn.ModuleList([Model(store), frozen])

    model = build(embedded_store)
    untrained = model.state_dict()
    step(model[0], torch.optim.SGD(model.parameters(), lr=1))
    with embank.open() as other:
        build(other).load_state_dict(untrained)
        with pytest.raises(RuntimeError, match=OTHER_ROWS):
            build(other).load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    "carry",
    [
        copy.deepcopy,
        lambda state: {key: value.cpu().clone() for key, value in state.items()},
        lambda state: safetensors.torch.load(safetensors.torch.save(state)),
    ],
)
def test_a_mark_is_a_plain_tensor(embedded_store, carry):
    model, optimizer = trainer(embedded_store)
    state = carry(model.state_dict())
    model.load_state_dict(state)
    step(model, optimizer)
    with pytest.raises(embank.Error, match=OTHER_ROWS):
        model.load_state_dict(state)


def test_a_spoilt_mark_is_refused_and_a_missing_one_is_not(embedded_store):
    model = Model(embedded_store, vocabulary_size=7)
    state = model.state_dict()
    with pytest.raises(embank.Error, match="neither a matrix nor the mark"):
        model.load_state_dict({key: value.half() for key, value in state.items()})
    with pytest.raises(RuntimeError, match=r"size mismatch.*to_torch"):
        nn.Embedding(7, 2).load_state_dict(model.table.state_dict(), strict=False)
    del state["table.weight"]
    model.load_state_dict(state)
    del state["first.bias"]
    assert model.load_state_dict(state, strict=False).missing_keys == ["first.bias"]


def test_safetensors_loads_as_strictly_as_it_is_told(embedded_store, tmp_path):
    model, optimizer = trainer(embedded_store)
    safetensors.torch.save_model(model, tmp_path / "model")
    step(model, optimizer)
    with pytest.raises(embank.Error, match=OTHER_ROWS):
        safetensors.torch.load_model(model, tmp_path / "model")
    safetensors.torch.load_model(model, tmp_path / "model", strict=False)


def test_an_average_of_states_loads_only_if_the_rows_were_the_same(embedded_store):
    def average(*states):
        return {key: 0.3 * states[0][key] + 0.7 * states[1][key] for key in states[0]}

    model, optimizer = trainer(embedded_store)
    first = copy.deepcopy(model.state_dict())
    assert all(value.is_floating_point() for value in first.values())
    model.load_state_dict(average(first, model.state_dict()))
    step(model, optimizer)
    with pytest.raises(embank.Error, match=OTHER_ROWS):
        model.load_state_dict(average(first, model.state_dict()))


def test_a_state_that_is_copied_in_place_is_checked_too(embedded_store):
    def copy_in():
        for key, value in state.items():
            model.state_dict()[key].copy_(value)
        return model(IDS)

    model, optimizer = trainer(embedded_store)
    state, before = copy.deepcopy(model.state_dict()), model(IDS)
    assert torch.equal(copy_in(), before)
    step(model, optimizer)
    with pytest.raises(embank.Error, match="edited in place"):
        copy_in()
    filled = model.state_dict()
    filled["table.weight"].copy_(state["table.weight"])
    model.load_state_dict(filled, strict=False)
    step(model, optimizer)


def test_the_state_of_a_plain_copy_brings_the_rows_back(embedded_store):
    model, optimizer = trainer(embedded_store, vocabulary_size=4, padding_idx=1)
    step(model, optimizer)
    best, expected = embank.torch.to_torch(model).state_dict(), model(IDS)
    step(model, optimizer)
    model.load_state_dict(best)
    assert torch.equal(model(IDS), expected)


def test_the_dense_weights_can_be_saved_after_the_store_is_closed(embedded_store):
    with embank.open() as store:
        model, optimizer = trainer(store)
        step(model, optimizer)
    state, again = model.state_dict(), Model(embedded_store)
    with pytest.raises(embank.Error, match=OTHER_ROWS):
        again.load_state_dict(state)
    again.load_state_dict(state, strict=False)
    assert torch.equal(again.first.weight, model.first.weight)


def test_a_copy_of_the_parameters_does_not_pass_for_the_rows(embedded_store):
    model = Model(embedded_store)
    model.load_state_dict(dict(model.named_parameters()))
    with pytest.raises(embank.Error, match="size mismatch"):
        model.load_state_dict({k: v.detach().clone() for k, v in model.named_parameters()})


def test_marks_are_checked_through_wrappers_and_renaming_hooks(embedded_store):
    model, optimizer = trainer(embedded_store)
    wrapper = nn.DataParallel(torch.compile(model, backend="eager"))
    wrapped, renamed = wrapper.state_dict(), {"old": model.state_dict()["table.weight"]}
    wrapper.load_state_dict(wrapped)
    step(model, optimizer)
    with pytest.raises(embank.Error, match=OTHER_ROWS):
        wrapper.load_state_dict(wrapped)
    model._register_load_state_dict_pre_hook(
        lambda state, *_: state.update({"table.weight": state.pop("old")})
    )
    with pytest.raises(embank.Error, match=OTHER_ROWS):
        model.load_state_dict(renamed)
    model.load_state_dict(renamed, strict=False)


def test_a_collection_and_a_tied_head_have_marks(embedded_store):
    tables = EmbeddingCollection(embedded_store, {"t": {"dim": 2}, "u": {"dim": 2}})
    tied = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4))
    tied[1].weight = tied[0].weight
    tied = convert(tied, embedded_store)
    states = tables.state_dict(), tied.state_dict()
    assert torch.equal(states[1]["0.weight"], states[1]["1.weight"])
    tables.load_state_dict(states[0])
    tied.load_state_dict(states[1], assign=True)
    assert tied[1].weight is tied[0].weight
    embedded_store.table("t").assign([1], [[1, 1]])
    step(tied, torch.optim.SGD(tied.parameters(), lr=1))
    with pytest.raises(embank.Error, match=OTHER_ROWS):
        tables.load_state_dict(states[0])
    with pytest.raises(embank.Error, match="other rows"):
        tied[1].load_state_dict({key: states[1][f"1.{key}"] for key in ("weight", "bias")})


@pytest.mark.parametrize("options", [{}, {"vocabulary_size": 4}])
def test_a_matrix_is_assigned(shared_store, options):
    plain, layer = nn.Embedding(4, 2), Embedding(shared_store, "t", 2, **options)
    layer.load_state_dict(plain.state_dict())
    assert torch.equal(layer(torch.arange(4)), plain.weight)
    with pytest.raises(embank.Error, match="size mismatch"):
        layer.load_state_dict(nn.Embedding(4, 3).state_dict())


def test_a_load_lets_the_state_in_although_other_workers_push(served, connect):
    store = served.open()
    model, optimizer = trainer(store)
    step(model, optimizer)
    worker = connect(served).table("t")
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    worker.push([3], [[1, 1]])
    embank.torch.save(store, state)
    state = embank.torch.load(store)
    worker.push([3], [[1, 1]])
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    step(model, optimizer)
    with pytest.raises(embank.Error, match=OTHER_ROWS):
        model.load_state_dict(state["model"])


def test_a_restore_brings_the_rows_back_and_a_checkpoint_takes_any_state(embedded):
    store = embedded.open()
    model, optimizer = trainer(store)
    step(model, optimizer)
    state, saved = copy.deepcopy(model.state_dict()), store.checkpoint()
    step(model, optimizer)
    Model(store.at(saved)).load_state_dict(model.state_dict())
    store.restore(saved)
    model.load_state_dict(state)


def test_an_optimizers_state_goes_with_the_slots(embedded_store):
    model, optimizer = trainer(embedded_store)
    first = through_a_file(optimizer.state_dict())
    model.table.table.assign([3], [[1, 1]])
    optimizer.load_state_dict(first)
    step(model, optimizer)
    state = through_a_file(optimizer.state_dict())
    trainer(embedded_store)[1].load_state_dict(state)
    step(model, optimizer)
    for target, saved in (
        (optimizer, first),
        (optimizer, state),
        (trainer(embedded_store)[1], state),
    ):
        with pytest.raises(embank.Error, match=OTHER_ROWS + ".*'embank_marks'"):
            target.load_state_dict(saved)
    del state["embank_marks"]
    optimizer.load_state_dict(state)
