import pytest

from commands import output_of, run
from support import ROOT

SCRIPT = ROOT / "scripts" / "make-secrets"


def verifies(folder, *options):
    authority, certificate = folder / "node" / "ca.pem", folder / "node" / "node.pem"
    verify = ["openssl", "verify", "-x509_strict", "-CAfile", authority]
    return run(*verify, *options, certificate).returncode == 0


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_certificate_names_the_hosts_and_serves_both_ends(tmp_path):
    output_of(SCRIPT, "my secrets", "a.example.com", "*.b.example", "10.0.0.5", "::1", cwd=tmp_path)
    folder = tmp_path / "my secrets"
    assert verifies(folder, "-purpose", "sslserver", "-verify_hostname", "a.example.com")
    assert verifies(folder, "-purpose", "sslclient", "-verify_hostname", "x.b.example")
    assert verifies(folder, "-verify_ip", "10.0.0.5")
    assert verifies(folder, "-verify_ip", "::1")
    assert not verifies(folder, "-verify_hostname", "c.example.com")
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *folder.rglob("*")])
    assert set(contents(folder / "node")) == set(contents(folder)) - {"ca.key"}
    assert contents(folder)["token"] != contents(folder)["read-token"]


def test_another_run_replaces_only_the_certificate_of_the_nodes(tmp_path):
    output_of(SCRIPT, tmp_path, "old")
    before = contents(tmp_path)
    output_of(SCRIPT, tmp_path, "new")
    changed = {name for name, data in contents(tmp_path).items() if data != before.get(name)}
    assert changed == {"node.pem", "node.key"}
    assert verifies(tmp_path, "-verify_hostname", "new")


@pytest.mark.parametrize("host", ["a:7400", "10.0.0.5:7400", "[::1]", "a,b", "", "999.0.0.1"])
def test_a_wrong_host_is_named_and_changes_nothing(tmp_path, host):
    output_of(SCRIPT, tmp_path, "a")
    before = contents(tmp_path)
    done = run(SCRIPT, tmp_path, host)
    assert done.returncode == 1
    assert done.stderr.startswith("make-secrets: ")
    assert host in done.stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("lost", ["ca.key", "node/ca.pem"])
def test_half_an_authority_is_not_replaced(tmp_path, lost):
    output_of(SCRIPT, tmp_path, "a")
    (tmp_path / lost).unlink()
    before = contents(tmp_path)
    assert f"no {lost}" in run(SCRIPT, tmp_path, "a").stderr
    assert contents(tmp_path) == before
