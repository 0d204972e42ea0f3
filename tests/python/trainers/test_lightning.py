"""Lightning's Trainer on a converted model, beside the same model in plain torch."""

import importlib
import signal

import pytest

import embank
from trainer_runs import assert_follows, assert_same, result_in, run_program, tags, weights

pytestmark = pytest.mark.long

BEST = {"monitor": "score", "save_top_k": 2}


@pytest.fixture(scope="module")
def runs():
    return importlib.import_module("lightning_runs")


@pytest.fixture
def callback(runs):
    return embank.lightning.Checkpoints


def fitted(runs, module, folder, *callbacks, ckpt_path=None, **options):
    trainer = runs.trainer(folder, *callbacks, **options)
    trainer.fit(module, runs.loader(), runs.loader(), ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"accumulate_grad_batches": 3},
        {"gradient_clip_val": 0.2},
        {"gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
        {"precision": "bf16-mixed"},
        {"precision": "64-true"},
        {"module": "Toggling"},
    ],
    ids=str,
)
def test_it_follows_the_original(runs, tmp_path, optimizer, options):
    options = dict(options)
    kind = getattr(runs, options.pop("module", "Module"))
    tolerance = 2e-2 if options.get("precision") == "bf16-mixed" else 1e-5
    with embank.open() as store:
        ours, theirs = kind(store, optimizer), kind(None, optimizer)
        for module in ours, theirs:
            fitted(runs, module, tmp_path, **options)
        assert_follows(ours.losses, theirs.losses, tolerance)
        assert_follows(weights(ours), weights(theirs), tolerance)


@pytest.mark.parametrize(
    ("where", "optimizer"), [("directory", "adagrad"), ("node", "adamw"), ("memory", "adagrad")]
)
def test_it_resumes_exactly_after_a_kill(runs, tmp_path, served, where, optimizer):
    if where == "node":
        served.open()
    store = {"directory": tmp_path / "data", "node": served.address, "memory": None}[where]
    options = {"store": store, "folder": tmp_path / "run", "optimizer": optimizer}
    assert run_program(runs, kill_at=10, **options) == -signal.SIGKILL
    assert run_program(runs, **options) == 0
    with embank.open() as fresh:
        assert_same(result_in(tmp_path / "run"), runs.main(fresh, tmp_path / "whole", optimizer))


def test_two_ranks_resume_and_match_one_process(runs, tmp_path, served):
    store = served.open()
    options = {"store": served.address, "folder": tmp_path / "run", "optimizer": "adagrad"}
    options |= {"ranks": 2, "devices": 2, "strategy": "ddp", "gradient_clip_val": 0.2}
    assert run_program(runs, kill_at=10, **options) != 0
    assert run_program(runs, **options) == 0
    theirs = runs.Module()
    runs.trainer(tmp_path / "plain", gradient_clip_val=0.2).fit(theirs, runs.loader())
    assert_follows(result_in(tmp_path / "run"), weights(theirs))
    assert len(tags(store)) == len(list((tmp_path / "run").glob("*.ckpt"))) == 2


def test_spawned_ranks_leave_the_parent_able_to_save(runs, tmp_path, served):
    served.open()
    options = {"folder": tmp_path, "optimizer": "sgd", "devices": 2, "strategy": "ddp_spawn"}
    assert run_program(runs, store=served.address, **options) == 0
    theirs = runs.Module(None, "sgd")
    runs.trainer(tmp_path / "plain").fit(theirs, runs.loader())
    assert_follows(result_in(tmp_path), weights(theirs))
    with embank.open() as fresh:
        loaded = embank.lightning.load(runs.Module(fresh), tmp_path / "end.pt")
        assert_same(weights(loaded), result_in(tmp_path))


@pytest.mark.parametrize("keep", [{}, {"save_weights_only": True}, {"save_last": "link"}], ids=str)
def test_the_best_model_comes_back_with_its_rows(runs, callback, own_store, tmp_path, keep):
    ours, theirs = runs.Module(own_store), runs.Module()
    trainer = fitted(runs, ours, tmp_path / "ours", callback(), keep=BEST | keep)
    plain = fitted(runs, theirs, tmp_path / "theirs", keep=BEST | keep)
    trainer.save_checkpoint(tmp_path / "end.ckpt")
    end = weights(ours)
    results = [each.test(None, runs.loader(), "best", verbose=False) for each in (trainer, plain)]
    assert_follows(*results)
    assert_follows(weights(ours), weights(theirs))
    trainer.validate(ours, runs.loader(), tmp_path / "end.ckpt", verbose=False)
    assert_same(weights(ours), end)
    assert len(tags(own_store)) == (3 if own_store.status()["storage"] else 0)


def test_the_other_package_takes_the_callback_too(runs, callback, own_store, tmp_path):
    import pytorch_lightning

    module = type("Module", (runs.Steps, pytorch_lightning.LightningModule), {})(own_store)
    fitted(runs, module, tmp_path, callback(), package=pytorch_lightning, keep=BEST)
    end = weights(module)
    second = next(tmp_path.glob("epoch=1-*"))
    fitted(
        runs, module, tmp_path / "again", callback(), package=pytorch_lightning, ckpt_path=second
    )
    assert_same(weights(module), end)


def test_without_the_callback_going_back_is_an_error(runs, own_store, tmp_path):
    module = runs.Module(own_store)
    trainer = fitted(runs, module, tmp_path, keep=BEST)
    with pytest.raises(embank.Error, match=r"embank\.lightning\.Checkpoints"):
        trainer.test(module, runs.loader(), "best")
    with pytest.raises(embank.Error, match=r"embank\.lightning\.Checkpoints"):
        fitted(runs, module, tmp_path, ckpt_path=trainer.checkpoint_callback.best_model_path)


def test_load_stands_in_for_load_from_checkpoint(runs, callback, tmp_path):
    with embank.open(tmp_path / "data") as store:
        trainer = fitted(runs, runs.Module(store), tmp_path / "ours", callback(), keep=BEST)
    best = trainer.checkpoint_callback.best_model_path
    plain = fitted(runs, runs.Module(), tmp_path / "theirs", keep=BEST)
    theirs = runs.Module.load_from_checkpoint(plain.checkpoint_callback.best_model_path)
    with embank.open() as store, pytest.raises(embank.Error, match=r"embank\.lightning\.load"):
        runs.Module.load_from_checkpoint(best, store=store)
    with embank.open() as store:
        assert_follows(weights(embank.lightning.load(runs.Module(store), best)), weights(theirs))


def test_a_weight_that_the_module_drops_is_not_loaded(runs, callback, own_store, tmp_path):
    module = runs.Module(own_store)
    trainer = fitted(runs, module, tmp_path, callback(), keep=BEST)
    end, module.strict_loading = weights(module), False
    module.on_load_checkpoint = lambda checkpoint: checkpoint["state_dict"].pop("net.tags.weight")
    trainer.test(module, runs.loader(), "best", verbose=False)
    unchanged = [name for name, each in weights(module).items() if each.equal(end[name])]
    assert unchanged == ["net.tags.weight"]


def test_the_tuner_leaves_the_rows_as_they_were(runs, callback, own_store, tmp_path):
    from lightning.pytorch.tuner import Tuner

    ours, theirs = runs.Module(own_store), runs.Module()
    for module, callbacks in (ours, [callback()]), (theirs, []):
        trainer = runs.trainer(tmp_path / str(len(callbacks)), *callbacks)
        Tuner(trainer).lr_find(module, runs.loader(), num_training=12, update_attr=False)
        assert not tags(own_store) or module is theirs
        trainer.fit(module, runs.loader())
    assert_follows(ours.losses, theirs.losses)
    assert_follows(weights(ours), weights(theirs))


def test_files_that_are_written_in_the_background_have_their_rows(runs, callback, tmp_path):
    from lightning.pytorch.plugins.io import AsyncCheckpointIO

    with embank.open(tmp_path / "data") as store:
        module, keep = runs.Module(store), {"save_top_k": -1}
        fitted(runs, module, tmp_path, callback(), keep=keep, plugins=[AsyncCheckpointIO()])
        end, second = weights(module), next(tmp_path.glob("epoch=1-*"))
        assert len(tags(store)) == 4
        fitted(runs, module, tmp_path / "again", callback(), ckpt_path=second)
        assert_same(weights(module), end)


def test_a_new_run_on_an_earlier_runs_rows_needs_consent(runs, callback, embedded, tmp_path):
    fitted(runs, runs.Module(embedded.open()), tmp_path / "first", callback())
    embedded.stop()
    module = runs.Module(embedded.open())
    with pytest.raises(embank.ConflictError, match="an earlier run has trained"):
        fitted(runs, module, tmp_path / "second", callback())
    fitted(runs, module, tmp_path / "second", callback(force=True))
    assert len(tags(embedded.store)) == 2


@pytest.mark.parametrize("name", ["StochasticWeightAveraging", "WeightAveraging"])
def test_averaging_weights_is_refused(runs, callback, tmp_path, name):
    kind = getattr(importlib.import_module("lightning.pytorch.callbacks"), name)
    averaging = kind(0.01, 2) if name.startswith("Stochastic") else kind()
    with embank.open() as store, pytest.raises(embank.Error, match="to_torch"):
        fitted(runs, runs.Module(store), tmp_path, callback(), averaging)
