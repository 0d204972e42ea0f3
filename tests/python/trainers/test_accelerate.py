"""Accelerate on a converted model, beside the same model in plain torch."""

import importlib
import shutil
import signal

import pytest

import embank
from trainer_runs import assert_follows, assert_same, result_in, run_program, tags, weights

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def runs():
    return importlib.import_module("accelerate_runs")


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad"])
@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 3, "tied": True}], ids=str)
def test_it_follows_the_original(runs, optimizer, options):
    with embank.open() as store:
        ours = runs.Loop(store, None, optimizer, **options).train(0, 12)
    assert_follows(ours, runs.Loop(None, None, optimizer, **options).train(0, 12))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("safetensors", [False, True])
def test_load_state_brings_the_rows_back(runs, own_store, tmp_path, tied, safetensors):
    loop = runs.Loop(own_store, tied=tied)
    embank.accelerate.register(loop.accelerator)
    embank.accelerate.register(loop.accelerator)
    for step in range(3):
        loop.train(step, step + 1)
        loop.accelerator.save_state(tmp_path / "last", safe_serialization=safetensors)
    end = loop.train(3, 12)
    loop.accelerator.load_state(tmp_path / "last")
    assert_same(loop.train(3, 12), end)
    assert len(tags(own_store)) == (1 if own_store.status()["storage"] else 0)


def test_it_resumes_exactly_after_a_kill(runs, tmp_path):
    options = {"store": tmp_path / "data", "folder": tmp_path, "tied": True}
    assert run_program(runs, kill_at=3, **options) == -signal.SIGKILL
    assert run_program(runs, **options) == 0
    with embank.open() as fresh:
        assert_same(result_in(tmp_path), runs.Loop(fresh, tied=True).train(0, 12))
    with embank.open(tmp_path / "data") as store:
        assert len(tags(store)) == 2


def test_two_ranks_resume_and_match_one_process(runs, tmp_path, served):
    served.open()
    options = {"store": served.address, "folder": tmp_path, "gradient_accumulation_steps": 2}
    assert run_program(runs, ranks=2, kill_at=3, **options) != 0
    assert run_program(runs, ranks=2, **options) == 0
    assert_follows(result_in(tmp_path), runs.Loop(gradient_accumulation_steps=2).train(0, 12))


def test_without_the_hooks_going_back_is_an_error(runs, tmp_path):
    with embank.open() as store:
        loop = runs.Loop(store)
        loop.accelerator.save_state(tmp_path)
        loop.train(0, 2)
        with pytest.raises(embank.Error, match=r"embank\.accelerate\.register"):
            loop.accelerator.load_state(tmp_path)


def test_a_folder_that_a_kill_left_half_overwritten_is_refused(runs, own_store, tmp_path):
    loop = runs.Loop(own_store)
    embank.accelerate.register(loop.accelerator)
    for name in "old", "new":
        loop.train(0, 2)
        loop.accelerator.save_state(tmp_path / name)
    shutil.copy(tmp_path / "new/embank_rows.npz", tmp_path / "old")
    with pytest.raises(embank.Error, match="other rows"):
        loop.accelerator.load_state(tmp_path / "old")


def test_a_saved_model_holds_its_rows(runs, tmp_path):
    from safetensors.torch import load_model

    with embank.open() as store:
        loop = runs.Loop(store, tied=True)
        end = loop.train(0, 3)
        loop.accelerator.save_model(loop.prepared, tmp_path)
    plain = runs.Loop(tied=True).model
    load_model(plain, tmp_path / "model.safetensors")
    assert_same(weights(plain), end)


def test_a_users_own_hooks_can_save_and_load(runs, embedded, tmp_path):
    store = embedded.open()
    loop = runs.Loop(store)
    loop.accelerator.register_save_state_pre_hook(
        lambda models, weights, folder: embank.torch.save(store, {}, tag="mine")
    )
    loop.accelerator.register_load_state_pre_hook(lambda *_: embank.torch.load(store, "mine"))
    loop.train(0, 3)
    loop.accelerator.save_state(tmp_path / "last")
    end = loop.train(3, 12)
    loop.accelerator.load_state(tmp_path / "last")
    assert_same(loop.train(3, 12), end)
