"""`embank check`, and through it the configuration file. Nothing here listens."""

import re

import pytest

from certificates import Authority
from data_directory import settings
from guards import READ_TOKEN, TOKEN, assert_no_token_in, with_tokens
from support import run_embank

CONFIG = """\
[[node]]
name = "alpha"
listen = "127.0.0.1:7555"
shards = 13

[training]
mode = "sync"
grads_to_wait = 17

[tables.users]
dim = 64
dtype = "float16"
optimizer = { kind = "adagrad", lr = 0.05 }
initializer = { kind = "normal", std = 0.01 }
"""


@pytest.fixture
def check(tmp_path):
    def run(text):
        path = tmp_path / "my cluster.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return run_embank("check", path)

    return run


def complaint(result):
    """The error message, without the folder, whose name may hold digits and words."""
    assert (result.returncode > 0, result.stdout) == (True, "")
    assert "Traceback" not in result.stderr
    assert "my cluster.toml" in result.stderr
    return result.stderr.split("my cluster.toml", 1)[1]


def test_check_prints_the_settings_in_force(check):
    result = check(CONFIG)
    assert (result.returncode, result.stderr) == (0, "")
    for word in ["alpha", "127.0.0.1:7555", "13", "sync", "17", "users", "float16", "adagrad"]:
        assert word in result.stdout


def test_every_key_has_a_default(check):
    result = check("")
    assert result.returncode == 0
    assert all(
        word in result.stdout for word in ["127.0.0.1:7400", "mode is not", "max_push_bytes"]
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CONFIG,
        CONFIG.replace("\n", "\r\n"),
        CONFIG.rstrip(),
        re.sub("sync|float16|normal", lambda m: m[0].upper(), CONFIG).replace("adag", "AdaG"),
    ],
    ids=["byte order mark", "CRLF", "no last newline", "letter case"],
)
def test_files_as_people_save_them(check, text):
    result = check(text)
    assert (result.returncode, result.stdout) == (0, check(CONFIG).stdout)


@pytest.mark.parametrize(
    ("right", "wrong", "line", "words"),
    [
        ("[training]", "[trainig]", 6, ["trainig", "training"]),
        ("listen", "lsiten", 3, ["lsiten", "listen"]),
        ("grads_to_wait", "grads_to_wiat", 8, ["grads_to_wiat", "grads_to_wait"]),
        ("dtype", "dtpye", 12, ["dtpye", "dtype"]),
        ("std =", "sdt =", 14, ["sdt", "std"]),
        ("lr =", "momentum =", 13, ["momentum"]),
        ('"sync"', '"snyc"', 7, ["snyc", "sync"]),
        ('"adagrad"', '"adagard"', 13, ["adagard", "adagrad"]),
        ('"float16"', '"flaot16"', 12, ["flaot16", "float16"]),
        ("= 17", "= 0", 8, ["grads_to_wait"]),
        ("= 17", '= "many"', 8, ["grads_to_wait"]),
        ("= 17", "= 4294967298", 8, ["grads_to_wait"]),
        ("= 13", "= -1", 4, ["shards"]),
        ("= 13", "= 1.5", 4, ["shards"]),
        ("= 64", "= 16385", 11, ["dim"]),
        ("0.05", "nan", 13, ["lr"]),
        (":7555", ":75555", 3, ["listen"]),
        ("dim = 64\n", "", 10, ["users", "dim"]),
        ('"sync"', "sync", 7, []),
        ("\n[training]", '[limits]\nmax_push_bytes = "lots"\n[training]', 6, ["max_push_bytes"]),
    ],
    ids=lambda value: value.strip()[:20] if isinstance(value, str) else "",
)
def test_a_mistake_is_named_with_its_file_and_line(check, right, wrong, line, words):
    message = complaint(check(CONFIG.replace(right, wrong)))
    assert re.search(r"\d+", message)[0] == str(line)
    for word in words:
        assert word in message


def test_lines_are_counted_alike_with_crlf(check):
    text = CONFIG.replace("dtype", "dtpye")
    assert complaint(check("\ufeff" + text.replace("\n", "\r\n"))) == complaint(check(text))


def test_a_file_that_is_not_utf8(check):
    assert complaint(check(CONFIG.encode("utf-16"))).strip()


def test_a_path_that_is_no_file(tmp_path):
    path = tmp_path / "my cluster.toml"
    assert complaint(run_embank("check", path)).strip()
    path.mkdir()
    assert complaint(run_embank("check", path)).strip()


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]"])
def test_listening_beyond_loopback_has_to_be_asked_for(check, host):
    text = f'[[node]]\nlisten = "{host}:7555"\n'
    assert "insecure" in complaint(check(text))
    assert check("[cluster]\ninsecure = true\n" + text).returncode == 0


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "[::1]"])
def test_loopback_has_many_names(check, host):
    assert check(f'[[node]]\nlisten = "{host}:7555"\n').returncode == 0


@pytest.mark.parametrize("word", ["True", "TRUE", "tRUE"])
def test_a_boolean_in_another_case(check, word):
    text = '[[node]]\nname = "a = False"\n[training]\nstaleness_modulation = {} # = TRUE\n'
    result = check(text.format(word))
    assert (result.returncode, result.stdout) == (0, check(text.format("true")).stdout)


def cluster_at(*hosts):
    return "".join(settings(node={"name": host, "listen": f"{host}:7400"}) for host in hosts)


@pytest.mark.parametrize("key", ["listen", "http"])
def test_a_token_allows_listening_beyond_loopback(check, tmp_path, key):
    text = settings(node={key: "0.0.0.0:7555"})
    assert all(word in complaint(check(text)) for word in [key, "token_file"])
    result = check(with_tokens(tmp_path) + text)
    assert (result.returncode, "token_file" in result.stdout) == (0, True)
    assert_no_token_in(result.stdout + result.stderr)


def test_a_peer_port_beyond_loopback_needs_mutual_tls(check, tmp_path):
    text = with_tokens(tmp_path) + cluster_at("10.0.0.1", "10.0.0.2")
    assert "mutual TLS" in complaint(check(text))
    tls = Authority(tmp_path).issue(hosts="IP:10.0.0.1,IP:10.0.0.2")
    assert "ca_file" in complaint(
        check(text + settings(tls={k: tls[k] for k in ["cert_file", "key_file"]}))
    )
    printed = check(text + settings(tls=tls))
    assert (printed.returncode, check(printed.stdout).stdout) == (0, printed.stdout)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b" \r\n", "empty"),
        (TOKEN.encode("utf-16"), "UTF-16"),
        (f"{TOKEN}\n{TOKEN}".encode(), "one line"),
        (TOKEN.encode() * 1000, "4096"),
        (READ_TOKEN.encode(), "same token"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_token_file_that_will_not_do(check, tmp_path, content, words):
    text = with_tokens(tmp_path)
    (tmp_path / "token").unlink() if content is None else (tmp_path / "token").write_bytes(content)
    message = complaint(check(text))
    assert re.match(r":[23]: cluster\.\w*token_file", message)
    assert words in message
    assert_no_token_in(message)


def test_certificates_that_will_not_do(check, tmp_path):
    authority = Authority(tmp_path)
    tls, other = authority.issue(), authority.issue("other")
    for keys, words in [
        (tls | {"key_file": other["key_file"]}, "not the key of the certificate"),
        (tls | {"cert_file": tls["key_file"]}, "PEM"),
        (tls | {"ca_file": "absent"}, "No such file"),
        ({"cert_file": tls["cert_file"]}, "needs a key_file"),
        ({"ca_file": tls["ca_file"]}, "needs a cert_file"),
    ]:
        assert words in complaint(check(settings(tls=keys)))


def test_likely_mistakes_get_a_warning(check, tmp_path):
    (tmp_path / "short").write_text("1234")
    authority, exposed = Authority(tmp_path), settings(node={"listen": "0.0.0.0:7400"})
    insecure = settings(cluster={"insecure": True})
    for text, words in [
        (insecure + exposed, "lets in anyone"),
        (with_tokens(tmp_path) + exposed, "sees the token"),
        (with_tokens(tmp_path) + exposed, "every user of this machine"),
        (settings(cluster={"token_file": "short"}), "guess"),
        (settings(tls=authority.issue(days=2)), "expires within"),
        (
            settings(tls=authority.issue("far")) + cluster_at("127.0.0.2", "127.0.0.3"),
            "not name 127.0.0.2",
        ),
        (insecure + cluster_at("10.0.0.1", "127.0.0.1"), "cannot reach"),
        (settings(node={"memory": "900TiB"}), "would be killed"),
        (settings(checkpoint={"dir": "saved", "every": "never"}), "a crash loses"),
        (settings(training={"mode": "sync"}), "grads_to_wait is 1"),
    ]:
        result = check(text)
        assert (result.returncode, words in result.stderr) == (0, True), result.stderr
