"""A table's mark changes with its rows, and goes wherever they go. So does its provenance."""

import shutil
from pathlib import Path

import pytest

import embank
from checks import exact_table, ones
from embank._drafts import create_draft, publish
from embank._marks import identities_of, marks_of, outdated, set_provenance
from guards import READ_TOKEN, TOKEN, with_tokens
from stock_connection import part
from support import run_embank

IDS = list(range(12))  # Some on every node.
ROWS = ones(12, 2)


def mark(source, name="t"):
    return marks_of(source, [name])[name]


def filled(store, name="t", rows=ROWS, provenance="", if_taken="keep"):
    with create_draft(store, name, '{"dim": 2, "seed": 1}', provenance) as draft:
        draft.assign(IDS, rows)
        publish(store, [(draft, if_taken)])
    return store.table(name)


def trained(store):
    """Makes every kind of change, and gives the tables' identities."""
    table = filled(store, provenance='a "model"\nof größe')
    table.push(IDS, ROWS)
    table.assign(IDS, 2 * ROWS)
    table.assign([], [], steps=7)
    table.remove(IDS[:3])
    table.alter(dtype="float16")
    exact_table(store, "idle")
    set_provenance(store, "idle", "set later")
    return identities_of(store, ["t", "idle"])


def test_only_a_change_of_its_rows_gives_a_table_a_new_mark(shared_store):
    table, other = exact_table(shared_store), exact_table(shared_store, "other")
    seen = [mark(shared_store)]
    for change in [
        lambda: table.push(IDS, ROWS),
        lambda: table.push(IDS, ROWS, wait=False),
        lambda: table.assign(IDS, ROWS),
        lambda: table.remove(IDS),
        lambda: table.alter(dtype="bfloat16"),
        lambda: table.alter(dtype="float32"),
        lambda: filled(shared_store, if_taken="replace"),
    ]:
        change()
        assert mark(shared_store) not in seen
        seen.append(mark(shared_store))
    other.push(IDS, ROWS)
    table.pull(IDS)
    table.assign([], [], steps=7)
    table.alter(optimizer="adam", combiner="sum", vocabulary_size=99)
    filled(shared_store, rows=5 * ROWS, if_taken="keep")
    shared_store.rename_table("t", "renamed")
    assert mark(shared_store, "renamed") == seen[-1]
    with pytest.raises(embank.NotFoundError):
        mark(shared_store)
    assert list(identities_of(shared_store, ["t", "other"])) == ["other"]


def test_steps_that_let_rows_expire_give_a_new_mark(shared_store):
    table = shared_store.create_table("t", 2, ttl_steps=3)
    table.assign(IDS, ROWS)
    before = mark(shared_store)
    table.assign([], [], steps=7)
    assert mark(shared_store) != before


def test_tables_that_were_made_alike_have_one_mark_in_any_store(shared_store):
    def marks(store):
        store.create_table("t", 2)
        filled(store, "filled")
        store.create_table("assigned", 2, seed=1).assign(IDS, ROWS)
        return marks_of(store, ["t", "filled", "assigned"])

    with embank.open() as own:
        expected = marks(own)
        assert marks(shared_store) == expected
        assert expected["filled"] == expected["assigned"]
        filled(own, "a", 2 * ROWS)
        own.create_table("b", 2, seed=1)
        own.create_table("c", 3, seed=1)
        own.create_table("d", 2, seed=1, initializer=embank.Normal(0, 1))
        identities = identities_of(own, ["t", "filled", *"abcd"])
    assert len({each.mark for each in identities.values()}) == 6
    assert [name for name in identities if not identities[name].is_untouched] == ["filled", "a"]


def test_one_push_gives_equal_tables_two_marks(shared_store):
    for name in "ab":
        exact_table(shared_store, name)
    assert mark(shared_store, "a") == mark(shared_store, "b")
    shared_store.push({"a": (IDS, ROWS), "b": (IDS, -ROWS)})
    assert mark(shared_store, "a") != mark(shared_store, "b")


def test_one_version_of_two_timelines_has_two_marks(directory):
    store = directory.open()
    table = exact_table(store)
    saved, before = store.checkpoint(), mark(store)
    version = table.push(IDS, ROWS)
    first = mark(store)
    store.restore(saved)
    assert mark(store) == before
    assert table.push(IDS, -ROWS) == version
    assert mark(store) != first


def test_changes_without_a_client_id_have_marks_of_their_own(serve, connect, dial):
    marks = []
    for node in serve(), serve():
        store = connect(node)
        exact_table(store)
        dial(node).ok("push", tables=[part([1], [1, len(marks)])])
        marks.append(mark(store))
    assert marks[0] != marks[1]


@pytest.mark.parametrize("end", ["crash", "stop"])
def test_marks_survive_the_log_and_a_checkpoint(directory, end):
    before = trained(directory.open())
    assert before["t"].provenance == 'a "model"\nof größe'
    assert before["idle"][1:] == ("set later", True)
    getattr(directory, end)()
    assert identities_of(directory.open(), before) == before


def test_marks_survive_a_clusters_restart(new_cluster, connect):
    cluster = new_cluster(2, durable=True)
    before = trained(connect(cluster))
    cluster.kill()
    assert identities_of(connect(cluster.start()), before) == before


def test_marks_go_with_a_checkpoint(embedded, follow, tmp_path):
    store = embedded.open()
    before = trained(store)
    saved = store.checkpoint()
    follower = follow(embedded.path)
    assert identities_of(follower.store, before) == before
    store.table("t").push(IDS, ROWS)
    follower.assert_reaches(store.checkpoint())
    assert mark(follower.store) == mark(store) != before["t"].mark
    assert identities_of(store.at(saved), before) == before
    run_embank("copy", saved.path, tmp_path / "copy")
    assert identities_of(embank.Checkpoint(tmp_path / "copy"), before) == before
    with embank.open(restore=saved.path) as seeded:
        assert identities_of(seeded, before) == before


def test_a_load_of_a_whole_table_brings_its_mark(embedded, shared_store):
    store = embedded.open()
    expected = trained(store)["t"]
    saved = store.checkpoint()
    shared_store.create_table("empty", 2, seed=1, dtype="float16")
    shared_store.load(saved, {"t": "empty"})
    shared_store.load(saved, {"t": "new"}, slots=False)
    shared_store.load(saved, {"t": "new"})
    found = identities_of(shared_store, ["empty", "new"])
    assert found == {"empty": expected, "new": expected}

    shared_store.table("new").push([77], ones(1, 2))
    shared_store.load(saved, {"t": "new"})
    assert mark(shared_store, "new") != expected.mark  # It still has id 77.
    shared_store.load(saved, {"t": "new"}, replace=True)
    assert mark(shared_store, "new") == expected.mark


def test_a_checkpoint_of_the_first_format_has_marks(tmp_path):
    sample = Path(__file__).parents[1] / "samples" / "format-1"
    found = []
    for copy in "ab":
        with embank.open(shutil.copytree(sample, tmp_path / copy)) as store:
            found.append(marks_of(store, store.tables()))
            assert mark(store.at(), "users") != found[-1]["users"]
    assert found[0] == found[1]
    assert len(set(found[0].values())) == 2


def test_a_provenance_has_a_limit(shared_store):
    with pytest.raises(embank.InvalidArgumentError, match="at most 1024 bytes"):
        filled(shared_store, provenance="x" * 1025)
    assert shared_store.tables() == []


def test_a_load_exempts_its_tables_until_the_client_changes_them(embedded):
    store = embedded.open()
    table = filled(store)
    saved, state = store.checkpoint(), marks_of(store, ["t"])
    table.push([77], ones(1, 2))
    later = marks_of(store, ["t"])
    assert (outdated(store, state), outdated(store, later)) == (["t"], [])
    store.load(saved)
    assert (outdated(store, state), outdated(store, later)) == ([], ["t"])
    table.assign([1], ones(1, 2))
    assert outdated(store, state) == ["t"]


@pytest.mark.parametrize("change", ["restore", "drop", "publish", "rename"])
def test_a_load_exempts_no_table_that_has_taken_the_place_of_its_own(embedded, change):
    store = embedded.open()
    filled(store, rows=2 * ROWS)
    filled(store, "other", 3 * ROWS)
    earlier = store.checkpoint()
    filled(store, if_taken="replace")
    saved, state = store.checkpoint(), marks_of(store, ["t"])
    store.load(saved, "t")
    if change == "restore":
        store.restore(earlier)
    elif change == "drop":
        store.drop_table("t")
        store.create_table("t", 2)
    elif change == "publish":
        publish(store, [(create_draft(store, "t", '{"dim": 2}'), "replace")])
    else:
        store.rename_table("t", "old")
        store.rename_table("other", "t")
    assert outdated(store, state) == ["t"]


def test_a_read_only_store_is_exempt(embedded, follow, serve, connect, tmp_path):
    other = {"t": bytes(8)}
    node = serve(with_tokens(tmp_path))
    writer = connect(node, token=TOKEN)
    exact_table(writer)
    assert outdated(writer, other) == ["t"]
    store = embedded.open()
    exact_table(store)
    store.checkpoint()
    for source in connect(node, token=READ_TOKEN), follow(embedded.path).store, store.at():
        assert outdated(source, other) == []
