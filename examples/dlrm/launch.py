"""Runs one trainer on a store in its own process, or several on a node."""

import os
import sys
from argparse import Namespace
from pathlib import Path

import torch

import embank
from dlrm.criteo import BadFileError
from dlrm.plain import plain_losses
from dlrm.training import train
from local_node import die_with_parent, local_node

TOLERANCE = 1e-4
TIMEOUT = 600  # A trainer may wait for others that are still skipping to their place in the data.


def launch(options: Namespace, scratch: Path) -> None:
    torch.set_num_threads(1)
    config = scratch / "node.toml"
    # A resumed run goes back to a checkpoint, so a log of later pushes would only cost time.
    lines = ["[storage]", 'durability = "checkpoint"', "[training]", f'mode = "{options.mode}"']
    if options.mode == "sync":
        lines.append(f"grads_to_wait = {options.trainers}")
    config.write_text("\n".join(lines))
    if options.trainers == 1:
        _trainer(0, options, config, None)
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with local_node(str(config), *(["--data", str(options.dir)] if options.dir else [])) as address:
        try:
            torch.multiprocessing.start_processes(  # type: ignore[attr-defined,no-untyped-call]
                _trainer, (options, config, address), options.trainers, start_method="fork"
            )
        except torch.multiprocessing.ProcessExitedException as error:  # type: ignore[attr-defined]
            sys.exit(f"dlrm: stopped, since trainer {error.error_index} did")


def _trainer(rank: int, options: Namespace, config: Path, address: str | None) -> None:
    try:
        with _store(rank, options, config, address) as store:
            losses = train(store, options, rank)
        if options.compare and rank == 0:
            gaps = [abs(a - b) for a, b in zip(losses, plain_losses(options), strict=False)]
            largest = max(gaps)
            print(f"largest gap to plain PyTorch over {len(gaps)} steps: {largest:.1e}", flush=True)
            if largest > TOLERANCE:
                sys.exit(f"dlrm: that is more than {TOLERANCE}")
    except (BadFileError, embank.Error) as error:
        sys.exit(f"dlrm: {error}")


def _store(rank: int, options: Namespace, config: Path, address: str | None) -> embank.Store:
    if address is None:
        return embank.open(options.dir, config=config)
    die_with_parent()
    meeting_place = (config.parent / "ranks").as_uri()
    torch.distributed.init_process_group(
        "gloo", meeting_place, rank=rank, world_size=options.trainers
    )
    return embank.connect(address, timeout=TIMEOUT)
