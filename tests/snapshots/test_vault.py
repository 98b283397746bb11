import asyncio
import secrets
import shutil
import socket
import subprocess
import sys

import hvac
import pytest

from space_kernels.base.paths import Paths
from space_kernels.config.source import ConfigSource
from space_kernels.daemon.storage.vault_token import VaultToken
from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots import keys
from space_kernels.snapshots.vault import renew_token
from tests.snapshots.support import Rig
from tests.support.events import poll_until
from tests.support.host import PROFILES, running_host
from tests.support.notebook import PATIENCE


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    program = shutil.which("vault")
    if program is None:
        pytest.fail("These tests need HashiCorp's `vault` on PATH.", pytrace=False)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    token = secrets.token_hex(16)
    options = [
        "-dev-no-store-token",
        f"-dev-listen-address={address}",
        f"-dev-root-token-id={token}",
    ]
    with subprocess.Popen(
        [program, "server", "-dev", "-log-level=error", *options],
        # Without a bus address, one of Vault's libraries starts a D-Bus daemon and leaves it.
        env={"HOME": str(tmp_path_factory.mktemp("vault")), "DBUS_SESSION_BUS_ADDRESS": "none"},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            assert any("Root Token:" in line for line in process.stdout), "Vault did not start."
            yield f"http://{address}", token
        finally:
            process.kill()


@pytest.fixture
def vault(server, monkeypatch):
    """An administrator's client, with the key `main` in a fresh Transit engine at its default."""
    address, token = server
    monkeypatch.setenv("VAULT_ADDR", address)
    monkeypatch.setenv("VAULT_TOKEN", token)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("VAULT_NAMESPACE", raising=False)
    monkeypatch.delenv("VAULT_TOKEN_FILE", raising=False)
    client = hvac.Client(url=address, token=token)
    client.sys.enable_secrets_engine("transit")
    client.secrets.transit.create_key("main")
    yield client
    client.sys.disable_secrets_engine("transit")
    client.adapter.close()


def new_token(vault, **terms):
    rules = 'path "transit/%s/main" { capabilities = ["update"] }\n'
    vault.sys.create_or_update_policy("snapshots", rules % "encrypt" + rules % "decrypt")
    return vault.auth.token.create(policies=["snapshots"], **terms)["auth"]["client_token"]


def is_alive(vault, token):
    try:
        return bool(vault.auth.token.lookup(token))
    except hvac.exceptions.Forbidden:
        return False


def was_renewed(vault, token):
    return "last_renewal_time" in vault.auth.token.lookup(token)["data"]


def keep_token(folder, until):
    """As a daemon with nothing else to do."""
    paths = Paths.under(folder)
    paths.config_file.write_text('snapshots.key = "vault:main"')

    async def keep():
        (token := VaultToken(ConfigSource(paths))).start()
        async with asyncio.timeout(PATIENCE):
            while not until():
                await asyncio.sleep(0.1)
        token.close()

    asyncio.run(keep())


def test_a_rotated_store_outlives_the_old_version_of_its_vault_key(vault, tmp_path):
    rig = Rig(tmp_path, "vault:main")
    saved = rig.whole(b"data")

    rig.store.rotate()
    vault.secrets.transit.update_key_configuration("main", min_decryption_version=2)

    assert rig.read(saved) == b"data"


def test_withdrawing_a_vault_key_stops_restores_until_it_is_given_back(vault, tmp_path):
    rig = Rig(tmp_path, "vault:main")
    saved = rig.whole(b"data")
    vault.secrets.transit.rotate_key("main")
    vault.secrets.transit.update_key_configuration("main", min_decryption_version=2)

    with pytest.raises(SpaceKernelsError, match="refused to decrypt"):
        rig.read(saved)

    vault.secrets.transit.update_key_configuration("main", min_decryption_version=1)
    assert rig.read(saved) == b"data"


def test_a_token_needs_only_encrypt_and_decrypt_and_can_be_revoked(vault, tmp_path, monkeypatch):
    monkeypatch.setenv("VAULT_TOKEN", token := new_token(vault))
    rig = Rig(tmp_path, "vault:main")
    saved = rig.whole(b"data")

    with pytest.raises(SpaceKernelsError, match="refused to rotate"):
        rig.store.rotate()
    rig.store.rotate(keys.open_key("vault:main", tmp_path))
    assert rig.read(saved) == b"data"

    vault.auth.token.revoke(token)
    with pytest.raises(SpaceKernelsError, match="permission denied"):
        rig.read(saved)


def test_a_token_is_kept_alive_past_its_time(vault, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("VAULT_TOKEN", new_token(vault, ttl="4s"))
    left_alone = new_token(vault, ttl="6s")

    keep_token(tmp_path, until=lambda: not is_alive(vault, left_alone))

    rig = Rig(tmp_path, "vault:main")
    assert rig.read(rig.whole(b"data")) == b"data"
    assert caplog.text == ""


def test_a_daemon_renews_its_token_only_if_its_key_is_in_vault(vault, monkeypatch):
    monkeypatch.setenv("VAULT_TOKEN", token := new_token(vault, ttl="1h"))

    with running_host("process") as host:
        host.stop_daemon()
        assert not was_renewed(vault, token)

        host.configure('snapshots.key = "vault:main"\n' + PROFILES)
        host.start_daemon()
        poll_until(lambda: was_renewed(vault, token))


@pytest.mark.parametrize("terms", [{"renewable": False}, {"explicit_max_ttl": "3600s"}])
def test_the_log_warns_of_a_token_that_cannot_last(vault, tmp_path, monkeypatch, caplog, terms):
    monkeypatch.setenv("VAULT_TOKEN", token := new_token(vault, ttl="1h", **terms))
    poll_until(lambda: renew_token().is_ending)

    keep_token(tmp_path, until=lambda: caplog.text)

    assert "cannot be renewed past that" in caplog.text and token not in caplog.text


def test_a_periodic_or_a_root_token_does_not_end(vault, monkeypatch):
    assert renew_token() == (float("inf"), False)
    monkeypatch.setenv("VAULT_TOKEN", new_token(vault, period="60s", ttl="1h"))
    assert renew_token() == (60, False)


def test_a_token_in_a_file_is_replaced_without_a_restart(vault, tmp_path, monkeypatch):
    monkeypatch.setenv("VAULT_TOKEN_FILE", str(file := tmp_path / "token"))
    rig = Rig(tmp_path, "vault:main")
    with pytest.raises(SpaceKernelsError, match="VAULT_TOKEN_FILE"):
        rig.whole(b"data")
    file.write_text(first := new_token(vault))
    saved = rig.whole(b"data")

    vault.auth.token.revoke(first)
    with pytest.raises(SpaceKernelsError, match="refused to renew"):
        renew_token()
    file.write_text(new_token(vault) + "\n")

    assert rig.read(saved) == b"data"


def test_a_store_moves_from_a_key_file_to_vault(vault, rig):
    vault.sys.enable_secrets_engine("transit", path="team/keys")
    vault.secrets.transit.create_key("kernels", mount_point="team/keys")
    saved = rig.whole(b"data")

    rig.store.rotate(keys.open_key("vault:team/keys/kernels", rig.home))

    assert Rig(rig.home, "vault:team/keys/kernels").read(saved) == b"data"
    with pytest.raises(SpaceKernelsError, match="refused to decrypt"):
        Rig(rig.home, "vault:main").read(saved)
    with pytest.raises(SpaceKernelsError, match="does not open"):
        Rig(rig.home).read(saved)


def test_a_vault_that_is_down_is_named(vault, tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("VAULT_ADDR", f"http://127.0.0.1:{closed.getsockname()[1]}")

        with pytest.raises(SpaceKernelsError, match="cannot be reached"):
            Rig(tmp_path, "vault:main").whole(b"data")


def test_a_missing_token_or_client_library_is_named(vault, tmp_path, monkeypatch):
    rig = Rig(tmp_path, "vault:main")

    monkeypatch.setenv("VAULT_TOKEN", "")
    with pytest.raises(SpaceKernelsError, match="Set VAULT_ADDR and VAULT_TOKEN"):
        rig.whole(b"data")
    monkeypatch.setitem(sys.modules, "hvac", None)
    with pytest.raises(SpaceKernelsError, match=r"space-kernels\[vault\]"):
        rig.whole(b"data")
