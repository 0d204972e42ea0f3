"""`embank.torch.save` and `load`."""

import argparse
import random

import numpy as np
import pytest
import torch

import embank
import embank.torch
from checks import refused, state
from data_directory import settings
from guards import TOKEN, with_tokens


class Trainer:
    def __init__(self, store, wrap=lambda model: model):
        torch.manual_seed(0)
        self.store, self.step = store, 0
        layer = embank.torch.Embedding(store, "users", 4, optimizer=embank.Adam(lr=0.1))
        self.model = wrap(torch.nn.Sequential(layer, torch.nn.Linear(4, 1)))
        self.dense = torch.optim.Adam(self.model.parameters(), lr=0.1)
        self.sparse = embank.torch.Optimizer(self.model)
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.sparse, [2, 5])
        self.parts = {k: vars(self)[k] for k in ("model", "dense", "sparse", "schedule")}

    def backward(self, rank=0):
        ids = torch.arange(6) * (self.step + rank + 1) % 11
        (self.model(ids) - 1).square().mean().backward()

    def train(self, end, rank=0):
        while self.step < end:
            self.dense.zero_grad()
            self.backward(rank)
            for part in self.dense, self.sparse, self.schedule:
                part.step()
            self.step += 1
        return self

    def save(self):
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        return embank.torch.save(self.store, {"step": self.step, **parts})

    def load(self):
        saved = embank.torch.load(self.store)
        self.step = saved["step"]
        for name, part in self.parts.items():
            part.load_state_dict(saved[name])
        return self

    def result(self):
        return state(self.store), [each.tolist() for each in self.model.parameters()]


def uninterrupted(end):
    with embank.open() as store:
        return Trainer(store).train(end).result()


def test_a_resumed_run_equals_one_never_interrupted(directory):
    trainer = Trainer(directory.open()).train(3)
    assert trainer.save().version == trainer.store.version
    trainer.train(5).store.checkpoint({"other": b"not from save"})
    trainer.train(6)
    directory.crash()
    assert Trainer(directory.open()).load().train(8).result() == uninterrupted(8)


def test_a_run_resumes_in_a_new_directory(embedded, tmp_path):
    written = Trainer(embedded.open()).train(3).save()
    with embank.open(tmp_path / "new", restore=written) as store:
        assert Trainer(store).load().train(8).result() == uninterrupted(8)


def test_with_nothing_saved_load_changes_nothing(directory):
    store = Trainer(directory.open()).train(2).store
    assert embank.torch.load(store) is None
    store.checkpoint()
    trainer = Trainer(store).train(1)
    before = trainer.result()
    assert embank.torch.load(store) is None
    assert trainer.result() == before


def test_load_drops_the_gradients_of_the_lost_history(embedded):
    trainer = Trainer(embedded.open()).train(3)
    trainer.save()
    trainer.train(4).backward()
    assert trainer.load().train(8).result() == uninterrupted(8)


@pytest.mark.parametrize("noticed", [True, False])
def test_load_answers_a_rollback(served, noticed):
    config = settings(storage={"durability": "checkpoint"})
    trainer = Trainer(served.open(config)).train(3)
    trainer.save()
    trainer.train(5)
    served.crash()
    served.open(config)
    if noticed:
        with pytest.raises(embank.RolledBackError):
            trainer.train(8)
    assert trainer.load().train(8).result() == uninterrupted(8)


def test_save_refuses_a_state_that_is_ahead_of_the_store(served, connect):
    other = served.open()
    trainer = Trainer(connect(served)).train(3)
    written = trainer.save()
    trainer.train(5)
    other.restore(force=True)
    with pytest.raises(embank.RolledBackError):
        trainer.save()
    assert other.checkpoints() == [written]


@pytest.mark.filterwarnings("error")
def test_the_usual_contents_of_a_state_load_safely(embedded):
    store = embedded.open()
    plain = {"python": random.getstate(), "best": np.float64(0.5), "epoch": np.int32(3)}
    embank.torch.save(store, {**plain, "np": np.random.get_state(), "rng": torch.get_rng_state()})
    saved = embank.torch.load(store)
    assert {key: saved[key] for key in plain} == plain
    assert (saved["np"][1] == np.random.get_state()[1]).all()
    assert torch.equal(saved["rng"], torch.get_rng_state())


def test_other_objects_are_unpickled_only_on_request(embedded):
    trainer, saved = Trainer(embedded.open()), {"options": argparse.Namespace(lr=1)}
    with pytest.warns(UserWarning, match="argparse.Namespace"):
        embank.torch.save(trainer.store, saved)
    store = trainer.train(1).store
    with refused(store, match="weights_only=False"):
        embank.torch.load(store)
    assert embank.torch.load(store, weights_only=False) == saved


def test_a_state_that_cannot_be_saved(embedded):
    store = embedded.open()
    for bad in {"f": lambda: 1}, torch.nn.Linear(1, 1):
        with pytest.raises(embank.InvalidArgumentError, match="state"):
            embank.torch.save(store, bad)
    assert store.checkpoints() == []


def run_one_rank(rank, address, async_address, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    with embank.connect(address) as store:
        trainer = Trainer(store, torch.nn.parallel.DistributedDataParallel)
        assert embank.torch.load(store) is None
        written = trainer.train(3, rank).save()
        assert store.checkpoints() == [written]
        expected = trainer.train(8, rank).result()
        assert trainer.load().step == 3
        assert trainer.train(8, rank).result() == expected
        with pytest.raises(embank.InvalidArgumentError, match="cannot be saved"):
            embank.torch.save(store, {"f": lambda: 1})

    with embank.connect(async_address) as store:
        store.create_table(f"of rank {rank}", 2)
        torch.distributed.barrier()
        written = store.checkpoint()
        torch.distributed.barrier()
        store.table(f"of rank {rank}").push([1], [[1.0, 1.0]])
        torch.distributed.barrier()
        if rank == 0:
            with embank.connect(async_address) as evaluator, pytest.raises(embank.ConflictError):
                evaluator.restore(written)
            assert store.restore(written).version == store.version
        torch.distributed.barrier()

    with embank.open(folder / f"own{rank}") as store:
        embank.torch.save(store, {"rank": rank})
        assert embank.torch.load(store) == {"rank": rank}
    torch.distributed.destroy_process_group()


@pytest.mark.long
def test_two_ranks_save_and_load_together(served, serve, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = served.open(settings(training={"mode": "sync", "grads_to_wait": 2}))
    other = serve(flags=["--data", tmp_path / "async"])
    torch.multiprocessing.spawn(run_one_rank, (served.address, other.address, tmp_path), 2)
    assert store.table("users").steps == 8


def test_a_whole_model_is_saved_without_its_token(tmp_path, serve, connect):
    node = serve(with_tokens(tmp_path), flags=["--data", tmp_path / "data"])
    store = connect(node, token=TOKEN)
    with pytest.warns(UserWarning, match="holds objects"):
        embank.torch.save(store, {"model": embank.torch.Embedding(store, "t", 2)})
    (saved,) = store.checkpoints()[-1].extra.values()
    assert node.address.encode() in saved
    assert TOKEN.encode() not in saved
