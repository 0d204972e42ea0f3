"""What the callbacks of all torch trainers share, in a plain loop."""

import pytest
import torch
from torch import nn

import embank
import embank.torch
from embank.torch._saves.model_rows import ModelRows, handles_of
from trainer_runs import OPTIMIZERS, assert_same, weights


class Run:
    def __init__(self, store, optimizer="adamw", force=False):
        torch.manual_seed(0)
        self.model = embank.torch.convert(nn.Sequential(nn.Embedding(9, 3), nn.Linear(3, 1)), store)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.rows, self.handles = ModelRows(False, force), handles_of(self.model)

    def train(self, steps):
        for step in steps:
            self.model(torch.tensor([step, 8])).square().sum().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return weights(self.model)

    def save(self, folder):
        folder.mkdir()
        self.rows.save_in(self.handles, folder)
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], folder / "state.pt")

    def load(self, folder):
        self.rows.load_from(self.handles, folder)
        model, optimizer = torch.load(folder / "state.pt")
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)


@pytest.mark.parametrize("saved_at", [0, 2])
def test_a_run_goes_back_and_trains_on_with_the_same_bits(own_store, tmp_path, saved_at):
    run = Run(own_store)
    run.train(range(saved_at))
    run.save(tmp_path / "saved")
    end = run.train(range(saved_at, 5))
    run.load(tmp_path / "saved")
    assert_same(run.train(range(saved_at, 5)), end)
    with embank.open() as fresh:
        run = Run(fresh)
        run.load(tmp_path / "saved")
        assert_same(run.train(range(saved_at, 5)), end)


def test_a_folder_without_rows_leaves_the_marks_to_refuse(own_store, tmp_path):
    run = Run(own_store)
    run.save(tmp_path / "saved")
    (tmp_path / "saved/embank_rows.npz").unlink()
    run.train([0])
    with pytest.raises(embank.ConflictError, match="other rows"):
        run.load(tmp_path / "saved")


def test_an_earlier_runs_rows_need_its_state_or_consent(embedded, tmp_path):
    run = Run(embedded.open())
    run.rows.check_start(run.handles)
    run.train([0])
    run.save(tmp_path / "saved")
    run.rows.check_start(run.handles)
    del run
    embedded.stop()

    run = Run(embedded.open())
    with pytest.raises(embank.ConflictError, match="an earlier run has trained table '0'"):
        run.rows.check_start(run.handles)
    ModelRows(False, force=True).check_start(run.handles)
    run.load(tmp_path / "saved")
    run.rows.check_start(run.handles)


def test_layers_on_a_checkpoint_are_passed_over(embedded, tmp_path):
    store = embedded.open()
    run = Run(store)
    run.handles += handles_of(embank.torch.Embedding(store.at(store.checkpoint()), "0", 3))
    run.save(tmp_path / "saved")
    before = weights(run.model)
    run.train([0])
    run.load(tmp_path / "saved")
    assert_same(weights(run.model), before)
