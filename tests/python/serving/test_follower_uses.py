"""What a follower can be pointed at, and what can be pointed at it."""

import re
import shlex
from pathlib import Path

import pytest

import embank
from checks import assert_same_bits, ones, state
from cluster import free_address
from data_directory import flip_bit, settings
from following import without_slots
from history import train, trained
from imported_table import IDS, ROWS, build
from support import ROOT, run_embank, run_python


def test_it_follows_a_cluster_and_refuses_its_configuration(new_cluster, connect, follow):
    cluster = new_cluster(2, settings(checkpoint={"dir": "checkpoints"}), durable=True)
    trainer, folder = trained(connect(cluster)), cluster.folder / "checkpoints"
    trainer.checkpoint()
    follower = follow(folder)
    for first, full in (8, False), (16, True):
        follower.assert_reaches(train(trainer, first, first + 8).checkpoint(full=full))
    for flags in [], ["--node", "b"]:
        result = run_embank("serve", cluster.folder / "a.toml", *flags, "--follow", folder)
        assert result.returncode == 1
        assert "a follower is one node" in result.stderr


def test_one_checkpoint_stays_and_a_link_to_one_may_move(embedded, follow, tmp_path):
    trainer = trained(embedded.open())
    first = trainer.checkpoint()
    second = train(trainer, 8, 10).checkpoint()
    link = tmp_path / "current"
    link.symlink_to(second.path)
    fixed, linked = follow(first.path), follow(link)
    linked.assert_reaches(second)
    third = train(trainer, 10, 12).checkpoint()
    (tmp_path / "next").symlink_to(third.path)
    (tmp_path / "next").rename(link)
    linked.assert_reaches(third)
    fixed.assert_reaches(first)

    manifest = Path(third.path) / "manifest.json"
    flip_bit(manifest, 99)
    result = run_embank("serve", "--listen", "127.0.0.1:0", "--follow", third.path)
    assert (result.returncode, result.stdout) == (1, "")
    assert str(manifest) in result.stderr


def test_it_writes_nothing_even_with_the_configuration_of_the_trainer(embedded, follow):
    def files():
        return {path: path.stat().st_ctime_ns for path in embedded.path.rglob("*")}

    newest = trained(embedded.open()).checkpoint()
    embedded.stop()
    before = files()
    follower = follow(embedded.path, settings(node={"data_dir": str(embedded.path)}))
    assert state(follower.store) == without_slots(embank.Checkpoint(newest))
    status = follower.store.status()
    assert status["storage"] is None
    assert status["follower"]["folder"] == str(embedded.path / "checkpoints")
    follower.stop()
    assert files() == before
    assert "no effect with --follow" in follower.log()


@pytest.mark.filterwarnings("ignore:there is no log")
def test_an_imported_table_is_served_before_and_after_training_sets_its_spec(embedded, follow):
    build(embedded.path / "checkpoints", imported={"least_vocabulary": None})
    follower = follow(embedded.path)
    options = {"optimizer": embank.Adagrad(lr=0.1)}
    table = follower.store.create_table("t", 4, **options)
    assert_same_bits(table.pull(IDS), ROWS)
    trainer = embedded.open()
    trainer.create_table("t", 4, **options).push([3, 4], ones(2, 4))
    follower.assert_reaches(trainer.checkpoint())


def test_the_guide_runs_as_it_is_printed(serve, follow, tmp_path):
    pytest.importorskip("torch")
    page = (ROOT / "docs" / "serving.md").read_text()
    model, training, serving = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "model.py").write_text(model)
    trainer_flags, follower_flags = map(shlex.split, re.findall(r"^embank serve (.*)", page, re.M))
    assert trainer_flags == ["--data", "data"]
    assert follower_flags == ["--follow", "data", "--listen", "127.0.0.1:7500"]
    trainer = serve(flags=trainer_flags, cwd=tmp_path)
    follower = follow(tmp_path / "data", ready=False, listen=(address := free_address()))
    script = f"""
{training.replace("127.0.0.1:7400", trainer.address)}
trained = model(torch.tensor([1, 2]), torch.tensor([3, 4])).detach()
embank.connect({address!r}).pull({{}}, min_version=store.version)
{serving.replace("127.0.0.1:7500", address)}
assert torch.equal(scores, trained), (scores, trained)
"""
    run_python(script, cwd=tmp_path)
    assert follower.await_ready().store.table("users").steps > 0
