"""A key that never leaves Vault's Transit engine."""

import base64
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any, Self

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
        try:
            import hvac  # type: ignore[import-untyped]
        except ImportError as error:
            raise SpaceKernelsError(
                f"The {self.label} needs the hvac package.", "Install space-kernels[vault]."
            ) from error
        address, token = os.environ.get("VAULT_ADDR"), os.environ.get("VAULT_TOKEN")
        if not address or not token:
            raise SpaceKernelsError(
                f"The {self.label} needs Vault's address and a token.",
                "Set VAULT_ADDR and VAULT_TOKEN where the daemon starts, and restart it.",
            )
        client = hvac.Client(
            url=address,
            token=token,
            namespace=os.environ.get("VAULT_NAMESPACE"),
            timeout=_TIMEOUT_SECONDS,
        )
        try:
            return getattr(client.secrets.transit, method)(**self._where, **arguments)
        except hvac.exceptions.VaultError as error:
            raise SpaceKernelsError(
                f"Vault refused to {method.partition('_')[0]} with the {self.label}.",
                "Check that Vault is unsealed, that this is the store's key and is not withdrawn, "
                "and that VAULT_TOKEN is valid and allows this.",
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
