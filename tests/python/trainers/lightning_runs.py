"""A Lightning module, converted or plain, and a program that trains it."""

import functools
import os

import lightning.pytorch
import torch
from torch import nn

import embank.lightning
import embank.torch
from trainer_runs import OPTIMIZERS, kill_self, start_program, weights


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.tags = nn.Embedding(30, 4), nn.EmbeddingBag(20, 4)
        self.head = nn.Linear(4, 1)

    def forward(self, items, tags, targets):
        return (self.head(self.items(items) * self.tags(tags))[:, 0] - targets).square().mean()


class Steps:
    """Its validation loss is lowest after the second epoch."""

    def __init__(self, store=None, optimizer="adagrad"):
        super().__init__()
        torch.manual_seed(0)
        self.net = Net() if store is None else embank.torch.convert(Net(), store)
        self.optimizer, self.losses, self.kill_at = optimizer, [], None

    def configure_optimizers(self):
        optimizer = OPTIMIZERS[self.optimizer](self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]

    def training_step(self, batch, _):
        if self.global_step == self.kill_at:
            kill_self()
        loss = self.net(*batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch, _):
        self.log("score", float(abs(self.current_epoch - 1)))
        self.log("loss", self.net(*batch))

    test_step = validation_step


class Module(Steps, lightning.pytorch.LightningModule):
    pass


class Toggling(Module):
    automatic_optimization = False

    def configure_optimizers(self):
        parts = self.net.items, self.net.tags, self.net.head
        return [OPTIMIZERS[self.optimizer](each.parameters()) for each in parts]

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            self.manual_backward(super().training_step(batch, index))
            self.clip_gradients(optimizer, 0.2, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)


def loader(batch_size=8):
    random = torch.Generator().manual_seed(1)
    ids = torch.randint(30, (32,), generator=random), torch.randint(20, (32, 3), generator=random)
    data = torch.utils.data.TensorDataset(*ids, torch.rand(32, generator=random))
    sampler = None
    if torch.distributed.is_initialized():  # Lightning's own would shuffle.
        sampler = torch.utils.data.DistributedSampler(data, shuffle=False)
    return torch.utils.data.DataLoader(data, batch_size, sampler=sampler)


def trainer(folder, *callbacks, package=lightning.pytorch, keep=None, **options):
    """`keep` has the options of its ModelCheckpoint."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = [*callbacks, package.callbacks.ModelCheckpoint(folder, **keep or {})]
    options = {"max_epochs": 4, "accelerator": "cpu", **quiet, **options}
    return package.Trainer(default_root_dir=folder, callbacks=callbacks, **options)


def main(store, folder, optimizer, kill_at=None, **options):
    module = Module(store, optimizer)
    module.kill_at = kill_at
    callback, ranks = embank.lightning.Checkpoints(), options.get("devices", 1)
    fitting = trainer(folder, callback, keep={"save_last": True}, **options)
    module.train_dataloader = functools.partial(loader, 8 // ranks)
    fitting.fit(module, ckpt_path="last")
    if options.get("strategy") == "ddp_spawn":
        fitting.save_checkpoint(os.path.join(folder, "end.pt"))
    return weights(module)


if __name__ == "__main__":
    start_program(main)
