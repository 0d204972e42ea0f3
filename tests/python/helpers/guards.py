"""Tokens for the tests' nodes."""

from data_directory import settings

TOKEN = "write-5f1c0e9a77b24d6e8c31"
READ_TOKEN = "read-b83d4a10c6e2497f95aa"
WRONG_TOKEN = "wrong-02c7e1f5d9a8436bb640"


def with_tokens(folder, token=TOKEN, read_token=READ_TOKEN):
    """A [cluster] section, whose files this writes."""
    (folder / "token").write_text(token + "\n")
    (folder / "read-token").write_text(read_token + "\n")
    files = {"token_file": str(folder / "token"), "read_token_file": str(folder / "read-token")}
    return settings(cluster=files)


def assert_no_token_in(text):
    assert not any(token in text for token in (TOKEN, READ_TOKEN, WRONG_TOKEN))
