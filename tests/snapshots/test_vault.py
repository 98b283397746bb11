import secrets
import shutil
import socket
import subprocess
import sys

import hvac
import pytest

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots import keys
from tests.snapshots.support import Rig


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
    client = hvac.Client(url=address, token=token)
    client.sys.enable_secrets_engine("transit")
    client.secrets.transit.create_key("main")
    yield client
    client.sys.disable_secrets_engine("transit")
    client.adapter.close()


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
    rules = 'path "transit/%s/main" { capabilities = ["update"] }\n'
    vault.sys.create_or_update_policy("snapshots", rules % "encrypt" + rules % "decrypt")
    token = vault.auth.token.create(policies=["snapshots"])["auth"]["client_token"]
    monkeypatch.setenv("VAULT_TOKEN", token)
    rig = Rig(tmp_path, "vault:main")
    saved = rig.whole(b"data")

    with pytest.raises(SpaceKernelsError, match="refused to rotate"):
        rig.store.rotate()
    rig.store.rotate(keys.open_key("vault:main", tmp_path))
    assert rig.read(saved) == b"data"

    vault.auth.token.revoke(token)
    with pytest.raises(SpaceKernelsError, match="permission denied"):
        rig.read(saved)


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
