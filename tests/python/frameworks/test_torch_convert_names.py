"""Which rows convert and from_pretrained give a model: restarts, clashes, imports, meta models."""

import copy
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import embank
from checks import refused, state
from embank._pretrained.moments import STANDARD_NORMAL, are_alike, moments_of
from embank.torch import Embedding, convert, to_torch
from layer_checks import ALL, DIM, IDS, ROWS


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, hidden=3, fill=None, rows=ROWS, **options):
        super().__init__()
        self.items, self.out = nn.Embedding(rows, DIM, **options), nn.Linear(DIM, hidden)
        if fill is not None:
            nn.init.constant_(self.items.weight, fill)

    def forward(self, ids):
        return self.out(self.items(ids))


class Other(Net):
    pass


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(IDS).sum().backward()
    optimizer.step()
    return model


def on_meta(make):
    with torch.device("meta"):
        return make()


def clash(store, cause):
    return refused(store, embank.ConflictError, f"{cause}.*prefix=")


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_restart_keeps_the_rows_whatever_its_seed(embedded, is_trained):
    first = convert(Net(), embedded.open())
    rows = (train(first) if is_trained else first).items(ALL)
    embedded.crash()
    store = embedded.open()
    before = state(store)
    for make in Net, lambda: on_meta(Net), lambda: Net().eval().requires_grad_(False):
        assert torch.equal(convert(make(), store).items(ALL), rows)
    assert torch.equal(convert(torch.compile(Net(), backend="eager"), store).items(ALL), rows)
    assert state(store) == before


def test_a_later_run_need_not_load_the_weights_again(serve, connect):
    node = serve()
    convert(Net(fill=7), connect(node))
    trainer = train(convert(Net(), connect(node)))
    assert (trainer.items(ALL) > 5).all()
    assert torch.equal(convert(Net(fill=0), connect(node)).items(ALL), trainer.items(ALL))


def frozen(model):
    return model.requires_grad_(False)


CLASHES = {
    "another model, a Net": (Net, Other),
    "other layers or sizes": (Net, lambda: Net(hidden=2)),
    f"matrix of {ROWS} rows": (Net, lambda: Net(rows=ROWS - 1)),
    "other weights": (lambda: Net(fill=1), lambda: Net(fill=2)),
    "never been trained": (lambda: frozen(Net()), Net),
    "started from an initializer": (lambda: on_meta(Net), Net),
}


@pytest.mark.parametrize("cause", CLASHES)
def test_another_model_is_refused_after_a_restart(embedded, cause):
    first, second = (make() for make in CLASHES[cause])
    rows = convert(first, embedded.open()).items(ALL[:-1])
    embedded.crash()
    store, own = embedded.open(), second.items(ALL[:-1])
    with clash(store, cause):
        convert(second, store)
    assert torch.equal(convert(copy.deepcopy(second), store, reuse=True).items(ALL[:-1]), rows)
    assert torch.equal(convert(second, store, prefix="student/").items(ALL[:-1]), own)


def test_another_model_is_refused_on_a_checkpoint(embedded):
    store = embedded.open()
    rows = train(convert(Net(), store)).items(ALL)
    view = store.at(store.checkpoint())
    readers = [convert(Net(fill=fill), view) for fill in (1, 2)]
    assert all(torch.equal(each.items(ALL), rows) for each in readers)
    with clash(store, "another model"):
        convert(Other(), view)


@pytest.mark.parametrize("is_trained", [False, True])
def test_a_student_is_refused_beside_its_teacher(shared_store, is_trained):
    def build():
        model = convert(Net(), shared_store)
        return train(model) if is_trained else model

    teacher = build()
    with clash(shared_store, "in this process"):
        build()
    assert torch.equal(convert(on_meta(Net), shared_store).items(ALL), teacher.items(ALL))


def test_an_evaluator_and_a_worker_may_live_beside_the_trainer(store):
    trainer, seen = train(convert(Net(), store)), []
    worker = threading.Thread(target=lambda: seen.append(convert(Net(), store).items(ALL)))
    worker.start()
    worker.join()
    seen.append(convert(Net().eval(), store).items(ALL))
    assert_close(seen, [trainer.items(ALL)] * 2, atol=0, rtol=0)
    with clash(store, "in this process"):
        convert(Net(fill=2).eval(), store)


@pytest.mark.parametrize(
    "cell",
    [
        "model = convert(Net(), store)",
        "model = Net()\nmodel = convert(model, store)\nkept.append(model)",
        "model = Net()\nconvert(model, store)\nkept.append(model)",
        "def build():\n    return convert(Net(), store)\nmodel = build()",
    ],
)
def test_a_notebooks_cell_may_run_again(store, cell):
    notebook = {"convert": convert, "Net": Net, "store": store, "kept": []}
    for _ in range(3):
        exec(cell, notebook)
        notebook["model"].load_state_dict(notebook["model"].state_dict())
        train(notebook["model"])
    assert store.table("items").steps == 3
    if "kept" not in cell and "build" not in cell:
        with clash(store, "in this process"):
            exec("student = convert(Net(), store)", notebook)


@pytest.mark.parametrize("trained", [0, 1])
def test_of_two_equal_models_the_one_that_did_not_train_is_refused(store, trained):
    plain = Net()
    models = [convert(copy.deepcopy(plain), store) for _ in range(2)]
    assert torch.equal(models[0](IDS), models[1](IDS))
    train(models.pop(trained))
    with clash(store, "two models"):
        models[0](IDS)


def test_a_seeded_evaluator_follows_its_trainer(store):
    plain = Net()
    trainer = train(convert(copy.deepcopy(plain), store))
    evaluator = convert(plain.eval(), store)
    assert torch.equal(train(trainer).items(ALL), evaluator.items(ALL))


def test_a_model_that_lost_its_variable_to_another_is_refused(store):
    kept = []
    for _ in range(2):
        model = convert(Net(), store)
        model.load_state_dict(model.state_dict())
        kept.append(train(model))
    with clash(store, "two models"):
        kept[0](IDS)


def test_a_second_run_does_not_train_on_from_the_rows_of_the_first(embedded):
    def run(**options):
        return train(convert(Net(), store, **options)).state_dict()

    store = embedded.open()
    saved = run()
    second = convert(Net(), store)
    second.items(ALL)  # An evaluator is built in the same way.
    with clash(store, "an earlier model of this program"):
        train(second)
    second.load_state_dict(saved)
    train(second)
    del second
    run(reuse=True)
    run(prefix="fold 2/")
    store.drop_table("items")
    run()
    embedded.crash()
    store = embedded.open()
    run()


def test_weights_from_another_point_of_the_training_are_not_passed_over(embedded):
    def resume(weights, **options):
        model = Net(rows=100)
        model.load_state_dict(weights)
        return convert(model, store, **options)

    start = Net(rows=100).state_dict()
    store = embedded.open()
    model = resume(start)
    best, last = (to_torch(train(model)).state_dict() for _ in range(2))
    saved, rows = model.state_dict(), model.items(ALL)
    embedded.crash()
    store = embedded.open()
    model = resume(best)
    with clash(store, "another point of the training"):
        model(IDS)
    model.load_state_dict(saved)
    assert torch.equal(model.items(ALL), rows)
    del model
    for weights, reuse in (start, False), (last, False), (best, True):
        assert torch.equal(resume(weights, reuse=reuse).items(ALL), rows)


def test_from_pretrained_refuses_other_weights(embedded):
    weights = torch.randn(ROWS, DIM)
    Embedding.from_pretrained(embedded.open(), "t", weights)
    embedded.crash()
    store = embedded.open()
    with refused(store, embank.ConflictError, "other weights.*another name"):
        Embedding.from_pretrained(store, "t", weights.index_fill(0, ALL[5], 0.5))
    layers = [Embedding.from_pretrained(store, "t", weights) for _ in range(2)]
    layers.append(Embedding.from_pretrained(store, "t", weights + 1, reuse=True))
    assert all(torch.equal(layer(ALL), weights) for layer in layers)


def test_draws_of_one_initializer_are_alike_and_others_are_not():
    generator = np.random.default_rng(0)
    for count in [2, 16, 40, 5000] * 200:
        one, other = (moments_of(generator.standard_normal(count)) for _ in range(2))
        assert are_alike(one, other)
    assert are_alike(one, STANDARD_NORMAL)
    for changed in 0.7 * generator.standard_normal(5000), generator.normal(0.3, 1, 5000):
        assert not are_alike(one, moments_of(changed))


def test_an_empty_table_gets_the_weights_and_keeps_its_spec(shared_store):
    table = shared_store.create_table("items", DIM, optimizer="adam", ttl_steps=9)
    spec, plain = table.spec, Net(padding_idx=0)
    model = convert(copy.deepcopy(plain), shared_store)
    assert torch.equal(model.items(ALL), plain.items.weight)
    assert torch.equal(to_torch(model).items.weight, plain.items.weight)
    assert table.spec == spec
    with clash(shared_store, "another model"):
        convert(Other(), shared_store)


def test_an_empty_table_that_cannot_get_the_weights_is_refused(embedded):
    store = embedded.open()
    layer = Embedding(store, "items", DIM)
    with clash(store, "reads its initial rows"):
        convert(Net(), store)
    view = store.at(store.checkpoint())
    with clash(store, "random ones"):
        convert(Net(), view)
    del layer
    store.create_table("small/items", DIM + 1)
    with refused(store, match="dim"):
        convert(Net(), store, prefix="small/")


def imported(tmp_path, model, wrapper="", **options):
    weights = {wrapper + key: value for key, value in model.state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "m.safetensors")
    return embank.import_checkpoint(
        "safetensors", tmp_path / "m.safetensors", tmp_path / "imported", **options
    )


@pytest.mark.parametrize(
    "options", [{}, {"rename": {"items.weight": "items"}}, {"dense": "items.weight"}]
)
def test_an_import_is_adopted_in_any_role(tmp_path, options):
    trained = Net()
    report = imported(tmp_path, trained, **options)
    with embank.Checkpoint(report) as view:
        frozen_model = convert(on_meta(Net), view)
        assert torch.equal(frozen_model.items(ALL), trained.items.weight)
        assert not frozen_model.items(ALL).requires_grad
    with embank.open(tmp_path / "data", restore=report) as store:
        model = convert(Net(), store)
        assert torch.equal(model.items.weight.detach(), trained.items.weight)
        rows = train(model).items(ALL)
        if not options:
            with clash(store, "in this process"):
                convert(Net(), store)
    with embank.open(tmp_path / "data") as store:
        assert torch.equal(convert(Net(), store).items(ALL), rows)
        embank.export_checkpoint("safetensors", store.checkpoint(), tmp_path / "out.safetensors")
    exported = safetensors.torch.load_file(tmp_path / "out.safetensors")
    assert exported.keys() == trained.state_dict().keys()
    assert torch.equal(exported["items.weight"], rows)


@pytest.mark.parametrize(
    ("wrapper", "rows", "options", "cause"),
    [
        ("module.", ROWS, {}, "rename_table"),
        ("", ROWS - 1, {}, f"imported with {ROWS - 1} rows"),
        ("", ROWS - 1, {"dense": "items.weight"}, "shape"),
    ],
)
def test_an_import_that_nearly_fits_is_refused(tmp_path, wrapper, rows, options, cause):
    report = imported(tmp_path, Net(rows=rows), wrapper, **options)
    with embank.open(restore=report) as store, refused(store, match=cause):
        convert(Net(), store)


def test_a_meta_table_starts_from_an_initializer(shared_store):
    model = convert(on_meta(lambda: Net(rows=10**12, padding_idx=1)), shared_store)
    model.to_empty(device="cpu").out.reset_parameters()
    model.items.reset_parameters()
    rows = model.items(torch.arange(5000))
    assert are_alike(moments_of(rows.detach().numpy()), STANDARD_NORMAL)
    assert (rows[1].any(), len(model.items.table)) == (False, 0)
    assert not torch.equal(train(model).items(torch.arange(5000)), rows)
    ones = convert(on_meta(Net), shared_store, prefix="ones/", initializer=1.0)
    assert (ones.items(ALL) == 1).all()
    with clash(shared_store, "in this process"):
        convert(on_meta(Net), shared_store, prefix="ones/")
    with refused(shared_store, match="meta device"):
        Embedding.from_pretrained(shared_store, "t", torch.empty(2, 2, device="meta"))


def test_a_head_trains_the_padding_row_of_a_meta_table(store):
    model = on_meta(lambda: Net(hidden=ROWS, padding_idx=1))
    model.out.weight = model.items.weight
    convert(model, store).to_empty(device="cpu")
    nn.init.zeros_(model.out.bias)
    assert model.out.weight is model.items.weight
    plain = to_torch(model)
    assert not plain.items.weight[1].any()
    assert_close(train(model).items(ALL), train(plain).items(ALL))
