"""The model, built once on embank and once on torch.nn. Only those two functions differ."""

import torch

import embank
import embank.torch

COLUMNS = 33  # A bias, and then 32 factors.
INITIAL_STD = 0.01
REGULARISATION = 0.1


class MatrixFactorisation(torch.nn.Module):
    """rating = mean + user bias + item bias + user factors . item factors"""

    def __init__(self, users: torch.nn.Module, items: torch.nn.Module, mean: float) -> None:
        super().__init__()
        self.users = users
        self.items = items
        self.mean = mean

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        return self._predict(self.users(users), self.items(items))

    def loss(self, users: torch.Tensor, items: torch.Tensor, ratings: torch.Tensor) -> torch.Tensor:
        user_rows: torch.Tensor = self.users(users)
        item_rows: torch.Tensor = self.items(items)
        errors = self._predict(user_rows, item_rows) - ratings
        penalty = user_rows.square().sum() + item_rows.square().sum()
        return (errors.square().sum() + REGULARISATION * penalty) / 2

    def _predict(self, user_rows: torch.Tensor, item_rows: torch.Tensor) -> torch.Tensor:
        biases = user_rows[:, 0] + item_rows[:, 0]
        return self.mean + biases + (user_rows[:, 1:] * item_rows[:, 1:]).sum(dim=1)


def on_embank(store: embank.Store, mean: float, seed: int) -> MatrixFactorisation:
    def table(name: str, table_seed: int) -> torch.nn.Module:
        return embank.torch.Embedding(
            store,
            name,
            COLUMNS,
            initializer=embank.Normal(0.0, INITIAL_STD),
            seed=table_seed,
        )

    return MatrixFactorisation(table("users", 2 * seed), table("items", 2 * seed + 1), mean)


def on_torch(user_count: int, item_count: int, mean: float, seed: int) -> MatrixFactorisation:
    generator = torch.Generator().manual_seed(seed)
    # Off is the default, but sparse Adagrad warns unless it is said.
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]

    def table(rows: int) -> torch.nn.Module:
        layer = torch.nn.Embedding(rows, COLUMNS, sparse=True)
        torch.nn.init.normal_(layer.weight, 0.0, INITIAL_STD, generator=generator)
        return layer

    return MatrixFactorisation(table(user_count), table(item_count), mean)
