"""A key that never leaves Vault's Transit engine, and the token that may use it."""

import base64
import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from space_kernels.errors import SpaceKernelsError

_TIMEOUT_SECONDS = 15


class VaultKey:
    def __init__(self, path: str) -> None:
        mount, _, name = path.rpartition("/")
        self._where = {"mount_point": mount or "transit", "name": name}
        self.label = f"Vault key {mount or 'transit'}/{name}"

    def wrap(self, data_key: bytes) -> str:
        reply = self._call("encrypt_data", plaintext=base64.b64encode(data_key).decode())
        return str(reply["data"]["ciphertext"])

    def unwrap(self, slots: Sequence[str]) -> bytes | None:
        refusal = None
        for slot in slots:
            if slot.startswith("vault:"):
                try:
                    reply = self._call("decrypt_data", ciphertext=slot)
                    return base64.b64decode(reply["data"]["plaintext"])
                except SpaceKernelsError as error:
                    # An interrupted rotation leaves a slot that belongs to another key.
                    refusal = error
        if refusal:
            raise refusal
        return None

    @contextlib.contextmanager
    def renewal(self) -> Iterator[Self]:
        self._call("rotate_key")
        yield self

    def _call(self, method: str, **arguments: str) -> Any:
        what = f"{method.partition('_')[0]} with the {self.label}"
        check = "that this is the store's key and is not withdrawn"
        with _client(self.label, what, check) as client:
            return getattr(client.secrets.transit, method)(**self._where, **arguments)


class Lifetime(NamedTuple):
    seconds: float
    is_ending: bool  # no renewal will add to it


def renew_token() -> Lifetime:
    check = "that the token has the `default` policy"
    with _client("Vault key", "renew the daemon's token", check) as client:
        token = client.auth.token.lookup_self()["data"]
        if not token.get("expire_time"):
            return Lifetime(math.inf, False)
        if not token.get("renewable"):
            return Lifetime(token["ttl"], True)
        left = client.auth.token.renew_self()["auth"]["lease_duration"]
        return Lifetime(left, left < token["creation_ttl"])


def _token() -> str:
    """The file is read each time, since Vault Agent replaces a token that has run out."""
    if not (file := os.environ.get("VAULT_TOKEN_FILE")):
        return os.environ.get("VAULT_TOKEN", "").strip()
    try:
        return Path(file).read_text("latin-1").strip()
    except OSError as error:
        raise SpaceKernelsError(
            f"The Vault token in {file} cannot be read: {error.strerror}.",
            "Start what writes it, or correct VAULT_TOKEN_FILE and restart the daemon.",
        ) from error


@contextlib.contextmanager
def _client(label: str, what: str, check: str) -> Iterator[Any]:
    try:
        import hvac  # type: ignore[import-untyped]
    except ImportError as error:
        raise SpaceKernelsError(
            f"The {label} needs the hvac package.", "Install space-kernels[vault]."
        ) from error
    address, token = os.environ.get("VAULT_ADDR"), _token()
    # The library's complaint about a malformed header would quote the token.
    if not address or not re.fullmatch("[!-~]+", token):
        raise SpaceKernelsError(
            f"The {label} needs Vault's address and a token of one word.",
            "Set VAULT_ADDR and VAULT_TOKEN or VAULT_TOKEN_FILE where the daemon starts, "
            "and restart it.",
        )
    client = hvac.Client(
        url=address,
        token=token,
        namespace=os.environ.get("VAULT_NAMESPACE"),
        timeout=_TIMEOUT_SECONDS,
    )
    try:
        yield client
    except hvac.exceptions.VaultError as error:
        raise SpaceKernelsError(
            f"Vault refused to {what}.",
            f"Check that Vault is unsealed, {check}, and that the token is valid and allows this.",
            str(error),
        ) from error
    except OSError as error:
        raise SpaceKernelsError(
            f"Vault at {address} cannot be reached.",
            "Check VAULT_ADDR, VAULT_CACERT and the network.",
            str(error),
        ) from error
    finally:
        client.adapter.close()
