"""bench/gpu_torch.py runs, at a tiny size."""

import re
import runpy
import sys

import pytest
import torch

from support import ROOT

TINY = ["--tables=2", "--rows=50", "--dim=8", "--ids=40", "--rounds=2", "--batches=2"]
WORK = ["lookup", "lookup and SGD", "lookup and Adam"]


@pytest.fixture
def bench():
    return runpy.run_path(str(ROOT / "bench" / "gpu_torch.py"))


def lines_of(output):
    return re.findall(r"^(lookup.*?)  +(.*?)  +\d+\.\d+ ", output, re.MULTILINE)


def test_it_times_every_contender(bench, cuda, capsys):
    bench["main"](TINY)
    contenders = ["torch.nn.Embedding", "device copy", "store", "embank.torch"]
    assert lines_of(capsys.readouterr().out) == [(w, c) for w in WORK for c in contenders]


def test_it_runs_without_embank(bench, cuda, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "embank", None)
    bench["main"](TINY)
    output = capsys.readouterr().out
    assert "embank is left out" in output
    assert lines_of(output) == [(w, c) for w in WORK for c in ["torch.nn.Embedding", "device copy"]]


def test_its_ids_follow_the_power_law(bench, cuda):
    rows, g = 1000, 1 - 1.05
    ids = bench["draw_ids"](100_000, rows, cuda).cpu()
    assert 0 <= ids.min() <= ids.max() < rows
    for top in 1, 30:
        share = ((top + 1) ** g - 1) / (rows**g - 1)
        assert (ids < top).to(torch.float64).mean() == pytest.approx(share, abs=0.01)
