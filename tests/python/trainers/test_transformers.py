"""Hugging Face's Trainer on a converted model, beside the same model in plain torch."""

import importlib
import shutil
import signal

import pytest
import torch

import embank
from trainer_runs import assert_follows, assert_same, result_in, run_program, tags, weights

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def runs():
    return importlib.import_module("transformers_runs")


@pytest.fixture
def callback(runs):
    return embank.transformers.Checkpoints


def trained(runs, model, folder, *callbacks, resume=None, **options):
    trainer = runs.trainer(model, folder, *callbacks, **options)
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


@pytest.mark.parametrize(
    ("kind", "optimizer", "options"),
    [
        *((kind, each, {}) for kind in ("gpt2", "bert", "llama") for each in ("sgd", "adagrad")),
        ("gpt2", "adagrad", {"gradient_accumulation_steps": 2, "warmup_steps": 2}),
        ("gpt2", "sgd", {"max_grad_norm": 0}),
        ("llama", "sgd", {"activation_checkpointing": True}),
        ("llama", "sgd", {"neftune_noise_alpha": 5}),
        ("llama", "sgd", {"bf16": True}),
        # The tied head names every row in each step, and so Adam too is the same.
        ("llama", None, {"weight_decay": 0.1, "adam_epsilon": 1e-4}),
    ],
    ids=str,
)
def test_it_follows_the_original(runs, tmp_path, kind, optimizer, options):
    options = {"optimizer": optimizer, "save_strategy": "no", **options}
    tolerance = 2e-2 if "bf16" in options else 1e-5
    with embank.open() as store:
        ours = trained(runs, runs.new_model(store, kind), tmp_path, **options)
        theirs = trained(runs, runs.new_model(None, kind), tmp_path, **options)
        assert_follows(runs.losses(ours), runs.losses(theirs), tolerance)
        assert_follows(weights(ours.model), weights(theirs.model), tolerance)


@pytest.mark.parametrize(
    ("where", "optimizer", "kill"),
    [
        ("directory", "adagrad", ("on_save", 6)),
        ("node", None, ("on_step_end", 8)),
        ("memory", "sgd", ("on_step_end", 8)),
    ],
    ids=str,
)
def test_it_resumes_exactly_after_a_kill(runs, tmp_path, served, where, optimizer, kill):
    if where == "node":
        served.open()
    store = {"directory": tmp_path / "data", "node": served.address, "memory": None}[where]
    options = {"folder": tmp_path / "run", "optimizer": optimizer, "save_total_limit": 1}
    assert run_program(runs, store=store, kill=kill, **options) == -signal.SIGKILL
    assert run_program(runs, store=store, **options) == 0
    with embank.open() as fresh:
        whole = runs.main(fresh, tmp_path / "whole", optimizer=optimizer)
    assert_same(result_in(tmp_path / "run"), whole)
    assert where != "node" or len(tags(served.store)) == 1


def test_two_ranks_resume_and_match_one_process(runs, tmp_path, served):
    served.open()
    options = {"store": served.address, "folder": tmp_path / "run", "model": {"kind": "llama"}}
    options |= {"ranks": 2, "ddp_backend": "gloo", "per_device_train_batch_size": 4, "best": True}
    assert run_program(runs, kill=("on_step_end", 5), **options) != 0
    assert run_program(runs, **options) == 0
    theirs = trained(runs, runs.new_model(None, "llama"), tmp_path / "plain", best=True)
    assert_follows(result_in(tmp_path / "run"), weights(theirs.model))


@pytest.mark.parametrize(
    "options", [{"save_total_limit": 1}, {"save_only_model": True, "save_total_limit": 2}], ids=str
)
def test_the_best_model_comes_back_with_its_rows(runs, callback, own_store, tmp_path, options):
    ours, theirs = runs.new_model(own_store), runs.new_model()
    trained(runs, ours, tmp_path / "ours", callback(), best=True, **options)
    trained(runs, theirs, tmp_path / "theirs", best=True, **options)
    assert_follows(weights(ours), weights(theirs))
    kept = options["save_total_limit"] if own_store.status()["storage"] else 0
    assert len(tags(own_store)) == kept


@pytest.mark.parametrize("restores_callbacks", [False, True])
def test_a_moved_checkpoint_resumes(runs, callback, own_store, tmp_path, restores_callbacks):
    model = runs.new_model(own_store)
    trained(runs, model, tmp_path / "run", callback())
    end, moved = weights(model), shutil.move(tmp_path / "run/checkpoint-6", tmp_path / "moved")
    options = {"restore_callback_states_from_checkpoint": restores_callbacks}
    trainer = runs.trainer(model, tmp_path / "run", **options)
    trainer.add_callback(callback)
    trainer.train(resume_from_checkpoint=str(moved))
    assert_same(weights(model), end)
    assert len(tags(own_store)) == (4 if own_store.status()["storage"] else 0)


@pytest.mark.parametrize("options", [{}, {"save_only_model": True}], ids=str)
def test_without_the_callback_going_back_is_an_error(runs, tmp_path, options):
    with embank.open() as store:
        model, advice = runs.new_model(store), r"embank\.transformers\.Checkpoints"
        with pytest.raises(embank.Error, match=advice):
            trained(runs, model, tmp_path, best=True, **options)
        with pytest.raises(embank.Error, match=advice):
            trained(runs, model, tmp_path, resume=tmp_path / "checkpoint-3", **options)


def test_the_callbacks_checkpoint_does_not_resume_without_it(runs, callback, own_store, tmp_path):
    trained(runs, runs.new_model(own_store), tmp_path, callback())
    with embank.open() as fresh, pytest.raises(embank.Error, match=r"transformers\.Checkpoints"):
        trained(runs, runs.new_model(fresh), tmp_path, resume=tmp_path / "checkpoint-3")


def test_a_plain_models_checkpoint_gives_its_rows(runs, callback, own_store, tmp_path):
    theirs = trained(runs, runs.new_model(), tmp_path, optimizer="sgd").model
    ours, resume = runs.new_model(own_store), tmp_path / "checkpoint-6"
    trained(runs, ours, tmp_path / "ours", callback(), resume=resume, optimizer="sgd")
    assert_follows(weights(ours), weights(theirs))


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_a_saved_model_loads_with_no_store(runs, callback, tmp_path, kind):
    with embank.open() as store:
        trainer = trained(runs, runs.new_model(store, kind), tmp_path, callback())
        trainer.save_model(tmp_path / "by_trainer")
        trainer.model.save_pretrained(tmp_path / "by_model")
        end = weights(trainer.model)
    for folder in "by_trainer", "by_model", "checkpoint-12":
        model = type(trainer.model).from_pretrained(tmp_path / folder)
        assert_same(weights(model), end)
        assert model.get_output_embeddings().weight is model.get_input_embeddings().weight


def test_a_state_without_rows_is_not_saved_as_a_pretrained_model(runs, tmp_path):
    with embank.open() as store:
        model = runs.new_model(store)
        with pytest.raises(embank.Error, match="Leave that argument out"):
            model.save_pretrained(tmp_path, state_dict=model.state_dict())


def test_the_hubs_mixin_saves_the_rows(runs, tmp_path):
    class Model(torch.nn.Module, pytest.importorskip("huggingface_hub").PyTorchModelHubMixin):
        def __init__(self):
            super().__init__()
            self.items = torch.nn.Embedding(5, 3)

    with embank.open() as store:
        model = embank.torch.convert(Model(), store)
        model.save_pretrained(tmp_path)
        assert_same(weights(Model.from_pretrained(tmp_path)), weights(model))


def test_gradient_checkpointing_may_be_enabled_before_convert(runs, tmp_path):
    ours, theirs = runs.new_model(), runs.new_model()
    ours.gradient_checkpointing_enable()
    with embank.open() as store:
        trained(runs, embank.torch.convert(ours, store), tmp_path / "ours", max_steps=2)
        trained(runs, theirs, tmp_path / "theirs", max_steps=2)
        assert_follows(weights(ours), weights(theirs))
        assert ours.get_input_embeddings()._forward_hooks
        ours.disable_input_require_grads()
        assert not ours.get_input_embeddings()._forward_hooks


def test_generating_and_tying_again_change_nothing(runs):
    with embank.open() as store:
        ours, theirs = runs.new_model(store).eval(), runs.new_model().eval()
        ours.tie_weights()
        assert ours.lm_head.weight is ours.transformer.wte.weight
        options = {"max_new_tokens": 6, "num_beams": 2, "pad_token_id": 0}
        assert_same(*(each.generate(runs.TOKENS[:3], **options) for each in (ours, theirs)))


def test_resizing_the_vocabulary_is_refused(runs):
    with embank.open() as store:
        model = runs.new_model(store)
        before = weights(model)
        model.resize_token_embeddings(40)
        with pytest.raises(embank.Error, match="resize_token_embeddings"):
            model.resize_token_embeddings(44)
        assert_same(weights(model), before)
        assert torch.is_tensor(model(runs.TOKENS).logits)
