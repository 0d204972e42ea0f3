"""Who may use a store's directory: one store at a time, and no other user of the machine."""

import os
import shutil
import signal
import stat
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import embank
from checks import state
from data_directory import settings
from history import state_after, train, trained
from support import run_embank, run_python


@pytest.mark.parametrize("copied", [False, True], ids=["untouched", "copied"])
def test_a_directory_has_one_user_at_a_time(embedded, config_file, tmp_path, copied):
    store = trained(embedded.open())
    if copied:  # This opens and closes the lock files, in the process that holds them.
        shutil.copytree(embedded.path, tmp_path / "copy")
    sharing = config_file(settings(checkpoint={"dir": str(embedded.path / "checkpoints")}))
    serve = "serve", "--listen", "127.0.0.1:0", "--data"
    with ThreadPoolExecutor(4) as pool:  # Each waits a while for the directory.
        nodes = [
            pool.submit(run_embank, *serve, embedded.path),
            pool.submit(run_embank, *serve, tmp_path / "third", sharing),
        ]
        openers = [
            pool.submit(embank.open, embedded.path),
            pool.submit(embank.open, tmp_path / "other", config=sharing),
        ]
    for node in nodes:
        assert (node.result().returncode, "in use" in node.result().stderr) == (1, True)
    for opener in openers:
        with pytest.raises(embank.UnavailableError, match="in use"):
            opener.result()
    assert state(train(store, 8, 10)) == state_after(10)


def test_a_forked_child_neither_holds_the_directory_nor_writes_to_it(tmp_path):
    script = """
        import os, sys, embank
        store = embank.open(sys.argv[1])
        store.create_table("t", 2)
        if os.fork() == 0:
            sys.exit()
        os.wait()
        assert store.checkpoints() == []
        try:
            embank.open(sys.argv[1])
        except embank.UnavailableError:
            print("held", end=" ")
        reader, writer = os.pipe()
        if os.fork() == 0:
            os.close(writer)
            os.read(reader, 1)
            os._exit(0)
        store.close()
        print(embank.open(sys.argv[1]).version)
    """
    assert run_python(script, tmp_path) == "held 1"


def test_a_child_that_outlives_its_killed_parent_does_not_hold_the_directory(tmp_path):
    script = """
        import os, signal, sys, embank
        store = embank.open(sys.argv[1])
        store.create_table("t", 2)
        if os.fork() == 0:
            sys.stdin.read()
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    command = sys.executable, "-c", textwrap.dedent(script), tmp_path
    with subprocess.Popen(command, stdin=subprocess.PIPE) as parent:
        assert parent.wait() == -signal.SIGKILL
        with embank.open(tmp_path) as store:
            assert store.tables() == ["t"]


@pytest.mark.parametrize(
    ("umask", "of_files", "of_folders"),
    [(0o000, 0o660, 0o770), (0o022, 0o640, 0o750), (0o077, 0o600, 0o700)],
)
def test_others_can_read_nothing_and_the_group_follows_the_umask(
    directory, umask, of_files, of_folders
):
    before = os.umask(umask)
    try:
        store = trained(directory.open())
        store.checkpoint({"note": b"x"})
        train(store, 8, 10).restore()
    finally:
        os.umask(before)
    paths = [directory.path, *directory.path.rglob("*")]
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in paths}
    assert modes == {(False, of_files), (True, of_folders)}
