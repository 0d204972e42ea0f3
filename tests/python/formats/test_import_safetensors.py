"""PyTorch's state_dicts, through safetensors and back."""

import json

import numpy as np
import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import embank
from checks import noise
from formats import assert_same, contents, cut, exported, imported, refusal, train


def model(seed=0):
    torch.manual_seed(seed)
    return nn.ModuleDict(
        {
            "users": nn.Embedding(11, 4),
            "tag_embedding": nn.EmbeddingBag(3, 4),
            "top": nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)),
            "fc2": nn.Linear(8, 2, bias=False),
            "conv": nn.Conv1d(2, 2, 3),
            "memory": nn.GRU(2, 2),
        }
    )


def assert_same_tensors(got, wanted):
    def bits(tensors):
        return {
            name: (each.dtype, each.shape, each.reshape(-1).view(torch.uint8).tolist())
            for name, each in tensors.items()
        }

    assert bits(got) == bits(wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_a_state_dict_comes_back_bit_for_bit(dtype, tmp_path):
    state = {
        name: each.to(dtype) / 3 if each.is_floating_point() else each + 2**53 + 1
        for name, each in model().state_dict().items()
    }
    state["mask"] = torch.tensor([[0, -torch.inf]], dtype=dtype)
    state["flags"] = torch.tensor([[True, False, True]])
    state["tiny"] = torch.tensor([0.5, 2]).to(torch.float8_e4m3fn)
    state["scale"] = torch.tensor(0.1, dtype=dtype)
    state["nothing"] = torch.zeros(0, dtype=torch.int16)
    save_file(state, tmp_path / "m.safetensors", {"format": "pt", "epoch": "3"})
    report = imported("safetensors", tmp_path / "m.safetensors", tmp_path / "in")
    assert report.tables == ["tag_embedding.weight", "users.weight"]
    arrays = contents(report)
    np.testing.assert_array_equal(arrays["users.weight/rows"], state["users.weight"].float())
    np.testing.assert_array_equal(arrays["dense/top.0.weight"], state["top.0.weight"].float())

    assert exported("safetensors", report, tmp_path / "out.safetensors").warnings == []
    assert_same_tensors(load_file(tmp_path / "out.safetensors"), state)
    with safetensors.safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "epoch": "3"}


def test_a_model_leaves_again_after_training(tmp_path):
    state = model().state_dict()
    save_file(state, tmp_path / "m.safetensors")
    first = imported(
        "safetensors", tmp_path / "m.safetensors", tmp_path / "in", rename={"users.weight": "users"}
    )
    with embank.open(tmp_path / "data", restore=first) as store:
        users = store.create_table("users", 4, optimizer=embank.Adagrad(lr=1))
        store.push({"users": ([2], np.ones((1, 4)))}, dense={"top.0.bias": np.ones(8)})
        state["users.weight"][2] = torch.from_numpy(users.pull(2))
        state["top.0.bias"] = torch.from_numpy(store.pull_dense()["top.0.bias"])
        assert not torch.equal(state["top.0.bias"], model().top[0].bias)
        path = store.checkpoint().path

    report = exported("safetensors", path, tmp_path / "out.safetensors")
    assert ["'accumulator'" in warning for warning in report.warnings] == [True]
    other = model(seed=1)
    other.load_state_dict(load_file(report.path))
    assert_same_tensors(other.state_dict(), state)
    whole = exported("safetensors", path, tmp_path / "whole.safetensors", slots=True)
    assert_same(contents(imported("safetensors", whole, tmp_path / "again")), contents(path))


def test_training_in_float32_is_not_rounded_away(tmp_path):
    save_file({"emb": torch.ones(3, 2, dtype=torch.bfloat16)}, tmp_path / "m.safetensors")
    first = imported("safetensors", tmp_path / "m.safetensors", tmp_path / "in")
    path = train(first, tmp_path / "data", "emb", [1], noise(1, 1, 2), dtype="float32")
    report = exported("safetensors", path, tmp_path / "out.safetensors")
    assert report.warnings == ["table 'emb' no longer fits bfloat16, and is written as float32"]
    np.testing.assert_array_equal(load_file(report.path)["emb"], contents(path)["emb/rows"])


@pytest.mark.parametrize("indexed", [False, True])
def test_shards_are_read_together_and_a_missing_one_is_named(indexed, tmp_path):
    files = {name: f"model-0000{n}-of-00003.safetensors" for n, name in enumerate("abc", 1)}
    for name, file in files.items():
        save_file({name: torch.ones(3, 2)}, tmp_path / file)
    if indexed:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert imported("safetensors", tmp_path, tmp_path / "all").tables == ["a", "b", "c"]
    (tmp_path / files["c"]).unlink()
    with refusal(tmp_path, files["c"]):
        imported("safetensors", tmp_path, tmp_path / "in")


def test_a_short_file_or_a_pickle_is_refused(tmp_path):
    file = tmp_path / "m.safetensors"
    save_file({"emb": torch.ones(3, 2)}, file)
    for size in reversed(range(file.stat().st_size)):
        cut(file, size)
        with refusal(tmp_path, file):
            imported("safetensors", file, tmp_path / "in")
    torch.save(model().state_dict(), file)
    for format in ("safetensors", "npy"):
        with refusal(tmp_path, file, "pickle"):
            imported(format, file, tmp_path / "in")
