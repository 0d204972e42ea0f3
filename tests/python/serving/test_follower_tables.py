"""A follower takes tables that were altered, renamed or loaded, and never shows a draft."""

import pytest

import embank
from checks import ones
from embank._drafts import create_draft, publish
from history import train, trained


def test_altered_and_renamed_tables_are_served(embedded, follow):
    trainer = trained(embedded.open())
    trainer.checkpoint()
    follower = follow(embedded.path)
    users = follower.store.table("users")
    for options in {"optimizer": embank.SGD(lr=1)}, {"dtype": "float16"}, {"max_rows": 1000}:
        trainer.table("users").alter(**options)
        follower.assert_reaches(train(trainer, 8, 12).checkpoint())
        assert users.pull([1, 2]).tolist() == trainer.table("users").pull([1, 2]).tolist()
    for old, new in ("users", "spare"), ("tags", "users"), ("spare", "people"):
        trainer.rename_table(old, new)
    follower.assert_reaches(trainer.checkpoint())
    assert users.pull([1]).shape == (1, 3)
    with pytest.raises(embank.NotFoundError):
        follower.store.table("tags")


@pytest.mark.parametrize("if_taken", ["replace", "merge"])
def test_a_draft_is_served_only_once_it_is_published(embedded, follow, if_taken):
    trainer = embedded.open()
    trainer.create_table("t", 2).assign([1, 2], ones(2, 2))
    with (
        create_draft(trainer, "t", '{"dim": 2}') as over,
        create_draft(trainer, "new", '{"dim": 2}') as new,
    ):
        for draft in over, new:
            draft.assign([2, 3], 5 * ones(2, 2))
        trainer.checkpoint()
        follower = follow(embedded.path)
        assert follower.store.tables() == follower.store.at().tables() == ["t"]
        assert follower.store.table("t").contains([1, 2, 3]).tolist() == [True, True, False]
        publish(trainer, [(over, if_taken), (new, "keep")])
    follower.assert_reaches(trainer.checkpoint())
    assert len(follower.store.table("t")) == {"replace": 2, "merge": 3}[if_taken]
    assert follower.store.table("new").pull([3]).tolist() == [[5, 5]]
