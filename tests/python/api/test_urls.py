"""A URL is refused wherever a path is taken, and never becomes a local folder."""

from pathlib import Path

import numpy as np
import pytest

import embank
from checks import exact_table
from data_directory import settings
from embank.formats import dlrm
from support import run_embank

URL = "s3://bucket/model"


@pytest.fixture(autouse=True)
def nothing_is_made(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not list(tmp_path.rglob("*:"))


@pytest.mark.parametrize("url", [URL, Path(URL), "HDFS:///model", "simplecache::gs://bucket"])
def test_in_python(url, config_file):
    np.save("t.npy", np.ones((2, 2), np.float32))
    with embank.open("data") as store:
        exact_table(store)
        checkpoint = store.checkpoint()
        for call in (
            lambda: embank.open(url),
            lambda: embank.open(restore=url),
            lambda: embank.open(config=config_file(settings(checkpoint={"dir": str(url)}))),
            lambda: embank.open(config=config_file(settings(node={"data_dir": str(url)}))),
            lambda: embank.Checkpoint(url),
            lambda: store.load(url),
            lambda: store.restore(url),
            lambda: embank.import_checkpoint("npy", "t.npy", url),
            lambda: embank.import_checkpoint("npy", url, "imported"),
            lambda: embank.export_checkpoint("npy", checkpoint, url),
            lambda: dlrm.save(url, {"feature_0_2": np.ones((2, 2), np.float32)}),
        ):
            with pytest.raises(embank.InvalidArgumentError, match=r"is the URL .* `embank copy"):
                call()


@pytest.mark.parametrize(
    "command", ["serve --data", "serve --restore", "serve --follow", "inspect", "verify", "diff"]
)
def test_in_the_command(command):
    name, *flags = command.split()
    arguments = [URL, "."] if name == "diff" else [*flags, URL]
    done = run_embank(name, *arguments, *(["--listen", "127.0.0.1:0"] if name == "serve" else []))
    assert (done.returncode, f"is the URL '{URL}'" in done.stderr) == (1, True)


@pytest.mark.parametrize("name", ["run:1/data", "12:30", "a/b:c"])
def test_a_colon_alone_makes_no_url(name):
    embank.open(name).close()
    assert Path(name, "log").is_dir()
