"""Two jobs share a node. Each is killed and resumes, and an evaluator reads both."""

import contextlib
import multiprocessing

import pytest
import torch

import embank
import embank.torch
from checks import contents
from data_directory import PATIENCE

SAVE_EVERY, END = 3, 12


def model_on(source, name, **options):
    torch.manual_seed(0)
    layer = embank.torch.Embedding(source, name, 4, **options)
    return torch.nn.Sequential(layer, torch.nn.Linear(4, 1))


def resume(store, name):
    try:
        return embank.torch.load(store)
    except embank.ConflictError:
        save = embank.torch.find_save(store)
        store.load(save, name, replace=True)
        return embank.torch.read_state(save)


def train(store, name, before_step=lambda step: None):
    model = model_on(store, name, optimizer=embank.Adam(lr=0.1))
    dense, sparse = torch.optim.Adam(model.parameters(), lr=0.1), embank.torch.Optimizer(model)
    start = 0
    if state := resume(store, name):
        model.load_state_dict(state["model"])
        dense.load_state_dict(state["dense"])
        start = state["step"]
    for step in range(start, END):
        before_step(step)
        dense.zero_grad()
        (model(torch.arange(6) * (step + len(name)) % 23) - 1).square().mean().backward()
        dense.step()
        sparse.step()
        if (step + 1) % SAVE_EVERY == 0:
            parts = {"model": model.state_dict(), "dense": dense.state_dict(), "step": step + 1}
            embank.torch.save(store, parts)
    before_step(END)


def run_job(address, name, pipe):
    """Says before each step that it has got there, and waits for leave to take it."""
    torch.set_num_threads(1)
    with embank.connect(address) as store:
        train(store, name, lambda step: (pipe.send(step), pipe.recv()))


class Job:
    def __init__(self, address, name):
        self.address, self.name = address, name
        self.process = None

    def start(self):
        """Gives the step that it goes on from."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["embank.torch", "torch._dynamo"])
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=run_job, args=(self.address, self.name, theirs))
        self.process.start()
        theirs.close()
        return self._reached()

    def run_to(self, end):
        while self.step < end:
            self.pipe.send(None)
            self._reached()

    def kill(self):
        if self.process is not None:
            self.process.kill()
            self.process.join()

    def _reached(self):
        assert self.pipe.poll(5 * PATIENCE)
        self.step = self.pipe.recv()
        return self.step


def result(store, name):
    """The rows and slots, and what the saved model computes."""
    model = model_on(store, name)
    model.load_state_dict(embank.torch.read_state(store)["model"])
    return contents(store.table(name)), model(torch.arange(23)).tolist()


@pytest.mark.parametrize("layout", ["node", pytest.param("cluster", marks=pytest.mark.long)])
def test_each_job_ends_with_the_bits_of_a_run_alone(layout, served, new_cluster, connect, tmp_path):
    server = new_cluster(3, durable=True) if layout == "cluster" else served.open() and served
    jobs = first, second = Job(server.address, "first"), Job(server.address, "second")
    with contextlib.ExitStack() as stack:
        for job in jobs:
            stack.callback(job.kill)
        assert first.start() == 0
        first.run_to(4)
        assert second.start() == 0
        second.run_to(5)

        first.kill()  # While the other job is connected.
        assert first.start() == 3
        first.run_to(8)
        second.run_to(7)
        evaluator = connect(server)
        evaluator.table("second")
        with pytest.raises(embank.ConflictError, match="still connected"):
            embank.torch.load(evaluator)

        for job in jobs:  # Now neither is there to speak for its steps.
            job.kill()
        assert first.start() == 6
        assert connect(server).table("second").steps == 7
        assert second.start() == 6
        first.run_to(END)
        second.run_to(11)

        second.kill()  # Nothing else has changed since its save, so the whole store goes back.
        before = connect(server).version
        assert second.start() == 9
        assert connect(server).version == before - 2
        second.run_to(END)

    for job in jobs:
        with embank.open(tmp_path / job.name) as alone:
            train(alone, job.name)
            assert result(connect(server), job.name) == result(alone, job.name)
