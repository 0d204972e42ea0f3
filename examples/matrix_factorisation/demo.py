"""The demo from end to end: start the nodes and trainers, train, report."""

import argparse

import torch

import embank
from matrix_factorisation.errors import DemoError
from matrix_factorisation.model import on_embank, on_torch
from matrix_factorisation.neighbours import list_neighbours
from matrix_factorisation.nodes import running_nodes
from matrix_factorisation.ratings import Ratings
from matrix_factorisation.trainers import other_trainers
from matrix_factorisation.training import Plan, rmse, split, train


def run_demo(ratings: Ratings, favourite: str | None, options: argparse.Namespace) -> None:
    """`favourite` is the title whose neighbours to list; by default the most rated item's."""
    # The batches are too small to share out, and idle threads would spin on the node's cores.
    torch.set_num_threads(1)
    training, held_out = split(ratings)
    plan = Plan(training, options.epochs, options.seed)
    mean, seed, ranks = plan.mean, plan.seed, options.trainers
    scores = {"predicting the mean": rmse(lambda users, items: mean, held_out)}
    try:
        with (
            running_nodes(options.nodes, ranks) as addresses,
            embank.connect(addresses, rank=0) as store,
        ):
            nodes = "an embank node" if options.nodes == 1 else f"{options.nodes} embank nodes"
            print(f"Started {nodes} on {', '.join(addresses)}", flush=True)
            if ranks > 1:
                print(f"{ranks} trainers share each batch, in sync mode", flush=True)
            model, optimizer = on_embank(store, mean, seed)
            with other_trainers(addresses, plan, ranks):
                train(model, optimizer, plan, "embank", rank=0, ranks=ranks)
            scores["embank"] = rmse(model, held_out)
            neighbours = list_neighbours(model, ratings, favourite)
    except embank.Error as error:
        raise DemoError(f"training stopped: {error}") from None
    if options.compare:
        model, optimizer = on_torch(len(ratings.user_ids), len(ratings.item_ids), mean, seed)
        train(model, optimizer, plan, "torch.nn.Embedding")
        scores["torch.nn.Embedding"] = rmse(model, held_out)

    print(f"\nRMSE on {len(held_out.ratings):,} held-out ratings (lower is better):")
    for name, score in scores.items():
        print(f"  {name:<21}{score:.4f}")
    print(f"\n{neighbours}")
