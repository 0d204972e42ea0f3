"""A job resumes from a backup, on another store."""

import embank
import embank.torch
from checks import state
from copies import copy, train
from data_directory import settings


def test_load_finds_the_save_that_a_backup_brought_along(served, tmp_path):
    store = served.open(settings(checkpoint={"keep": 1}))
    train(store, 1)
    embank.torch.save(store, {"step": 7})
    saved = state(store)
    train(store, 2, full=True)
    copy(served.address, tmp_path / "backup")
    with embank.open(tmp_path / "new", restore=tmp_path / "backup") as new:
        assert state(new) == state(store)
        new.table("t").pull([1])
        assert embank.torch.load(new) == {"step": 7}
        assert state(new) == saved
