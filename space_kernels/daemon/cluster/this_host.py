"""Who this host is to the others that share a user's bucket."""

import os
import secrets
import socket

from msgspec.structs import replace

from space_kernels.base import files
from space_kernels.daemon.storage import formats
from space_kernels.daemon.storage.formats import Record, VmSpec
from space_kernels.daemon.storage.user_storage import UserStorage
from space_kernels.leases.claim import Claim
from space_kernels.leases.lease import Holder
from space_kernels.leases.registry import Registry
from space_kernels.snapshots.objects import Folder
from space_kernels.snapshots.settings import S3
from space_kernels.workspace.host import off_limits


class ThisHost:
    def __init__(self, storage: UserStorage) -> None:
        self.storage = storage
        self._holders: dict[S3, Holder] = {}

    @property
    def holder(self) -> Holder | None:
        """None unless the store is on S3."""
        if not (s3 := (storage := self.storage).s3):
            return None
        if s3 not in self._holders:
            token = storage.paths.state / "host-token"
            if not token.exists():
                files.write_atomically(token, secrets.token_hex(16).encode(), durable=True)
            name = storage.config().system.host or os.environ.get("SPACE_KERNELS_HOST")
            self._holders[s3] = Holder(
                token.read_text(),
                name or socket.gethostname(),
                s3.lease,
                Registry(storage.bucket(s3), lambda: storage.mirror().remote()),
                Folder(storage.leases(s3)),
            )
        return self._holders[s3]

    def record_of(self, claim: Claim) -> Record:
        record = formats.decode(claim.record, Record)
        return replace(record, spec=self.localised(record.spec))

    def localised(self, spec: VmSpec) -> VmSpec:
        """A workspace was planned to hide another host's keys and state. It must hide these too."""
        if not (spec.shares and self.storage.s3) or self.storage.user is not None:
            return spec
        ours = *off_limits.private_folders(self.storage.paths), *self.storage.config().private_paths
        return spec.with_shares(
            lambda share: replace(share, conceal=tuple(dict.fromkeys((*share.conceal, *ours))))
        )
