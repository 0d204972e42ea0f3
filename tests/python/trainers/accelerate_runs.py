"""A loop under Accelerate, and a program that runs it."""

import os

import accelerate
import torch
from accelerate.utils import ProjectConfiguration
from torch import nn

import embank.accelerate
import embank.torch
from trainer_runs import OPTIMIZERS, kill_self, start_program, weights

BATCHES = torch.randint(30, (12, 8), generator=torch.Generator().manual_seed(1))


class Loop:
    """With a `folder`, Accelerate names the checkpoints and keeps the last two."""

    def __init__(self, store=None, folder=None, optimizer="adagrad", tied=False, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(30, 4), nn.Linear(4, 4), nn.Linear(4, 30))
        if tied:
            self.model[2].weight = self.model[0].weight
        if store is not None:
            embank.torch.convert(self.model, store)
        naming = ProjectConfiguration(folder and str(folder), None, folder is not None, 2)
        self.accelerator = accelerate.Accelerator(cpu=True, project_config=naming, **options)
        self.prepared, self.optimizer = self.accelerator.prepare(
            self.model, OPTIMIZERS[optimizer](self.model.parameters())
        )

    def train(self, start, stop):
        accelerator = self.accelerator
        for batch in BATCHES[start:stop, accelerator.process_index :: accelerator.num_processes]:
            with accelerator.accumulate(self.prepared):
                loss = nn.functional.cross_entropy(self.prepared(batch), (batch + 1) % 30)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(self.prepared.parameters(), 0.5)
                self.optimizer.step()
                self.optimizer.zero_grad()
        return weights(self.model)


def main(store, folder, kill_at=None, **options):
    loop, first = Loop(store, folder, **options), 0
    embank.accelerate.register(loop.accelerator)
    if os.path.exists(saved := os.path.join(folder, "checkpoints")):
        loop.accelerator.load_state()
        first = 1 + max(int(name.split("_")[1]) for name in os.listdir(saved))
        loop.accelerator.project_configuration.iteration = first
    for part in range(first, 6):
        loop.train(2 * part, 2 * part + 2)
        if part == kill_at:
            kill_self()
        loop.accelerator.save_state()
    return weights(loop.model)


if __name__ == "__main__":
    start_program(main)
