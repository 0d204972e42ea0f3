"""The demo from end to end: start a node, train, report."""

import torch

import embank
from matrix_factorisation.errors import DemoError
from matrix_factorisation.model import MatrixFactorisation, on_embank, on_torch
from matrix_factorisation.neighbours import most_rated, nearest
from matrix_factorisation.node import running_node
from matrix_factorisation.ratings import Ratings
from matrix_factorisation.training import rmse, split, train


def run_demo(
    ratings: Ratings, favourite: str | None, epochs: int, seed: int, compare: bool
) -> None:
    """`favourite` is the title whose neighbours to list; by default the most rated item's."""
    # The batches are too small to share out, and idle threads would spin on the node's cores.
    torch.set_num_threads(1)
    training, held_out = split(ratings)
    mean = float(training.ratings.double().mean())
    scores = {"predicting the mean": rmse(lambda users, items: mean, held_out)}
    try:
        with running_node() as address, embank.connect(address) as store:
            print(f"Started an embank node on {address}", flush=True)
            model, optimizer = on_embank(store, mean, seed)
            train(model, optimizer, training, epochs, seed, "embank")
            scores["embank"] = rmse(model, held_out)
            neighbours = _neighbours_report(model, ratings, favourite)
    except embank.Error as error:
        raise DemoError(f"training stopped: {error}") from None
    if compare:
        model, optimizer = on_torch(len(ratings.user_ids), len(ratings.item_ids), mean, seed)
        train(model, optimizer, training, epochs, seed, "torch.nn.Embedding")
        scores["torch.nn.Embedding"] = rmse(model, held_out)

    print(f"\nRMSE on {len(held_out.ratings):,} held-out ratings (lower is better):")
    for name, score in scores.items():
        print(f"  {name:<21}{score:.4f}")
    print(f"\n{neighbours}")


def _neighbours_report(model: MatrixFactorisation, ratings: Ratings, favourite: str | None) -> str:
    candidates = most_rated(ratings)
    item = next((item for item in candidates if ratings.name_of(item) == favourite), candidates[0])
    lines = [
        f"Nearest to {ratings.name_of(item)}, by cosine, among the {len(candidates)} most rated:"
    ]
    for other, similarity in nearest(model, item, candidates):
        lines.append(f"  {similarity:5.2f}  {ratings.name_of(other)}")
    return "\n".join(lines)
