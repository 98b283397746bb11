"""Named objects on S3. Every call blocks. Nothing else in the package speaks to the server."""

import contextlib
import functools
import re
import secrets
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from space_kernels.base.aws_keys import AwsKeys
from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots.s3_login import Login
from space_kernels.snapshots.settings import S3
from space_kernels.snapshots.users import USERS

if TYPE_CHECKING:
    from obstore import PutMode
    from obstore.store import S3Config, S3Store

_BULK_SECONDS, _QUICK_SECONDS = 120, 10
# The library does not know these for refusals in a listing, or when AWS sends them as a 400.
_BAD_KEYS = (
    *("ExpiredToken", "InvalidToken", "TokenRefreshRequired"),
    *("InvalidAccessKeyId", "SignatureDoesNotMatch"),
)


class Outage(SpaceKernelsError):
    """The server did not answer. A write may have been made all the same."""


class Versioned(NamedTuple):
    data: bytes
    version: str


class Listed(NamedTuple):
    size: int
    version: str


def _settings(s3: S3, keys: AwsKeys) -> "S3Config":
    settings: S3Config = {"access_key_id": keys.id or "", "secret_access_key": keys.secret}
    if keys.token:
        settings["session_token"] = keys.token
    if s3.endpoint:
        settings["endpoint"] = s3.endpoint
    if s3.region:
        settings["region"] = s3.region
    return settings


class _Server:
    def __init__(self, s3: S3) -> None:
        self._s3, self.login = s3, Login(s3)
        self._clients: dict[float, tuple[AwsKeys, S3Store]] = {}
        self.checked = False

    @property
    def bulk(self) -> "S3Store":
        return self._client(_BULK_SECONDS)

    @property
    def quick(self) -> "S3Store":
        """For small objects. A request that hangs must leave time to try a lease again."""
        return self._client(_QUICK_SECONDS)

    def _client(self, seconds: float) -> "S3Store":
        try:
            keys = self.login.keys()
        except SpaceKernelsError as error:
            if self._clients:  # it has worked, so it is the keys' issuer that is down
                raise Outage(error.cause, error.fix) from None
            raise
        if seconds not in self._clients or self._clients[seconds][0] != keys:
            self._clients[seconds] = keys, self._connect(keys, seconds)
        return self._clients[seconds][1]

    def _connect(self, keys: AwsKeys, seconds: float) -> "S3Store":
        from obstore.store import S3Store

        return S3Store(
            self._s3.bucket,
            config=_settings(self._s3, keys),
            client_options={
                "allow_http": (self._s3.endpoint or "").startswith("http:"),
                "timeout": timedelta(seconds=seconds),
            },
            retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=seconds / 2)},
        )


_server = functools.cache(_Server)


class Bucket:
    """The admin's part of the bucket, or that of a user, whose name is already encoded."""

    def __init__(self, s3: S3, user: str | None = None) -> None:
        self._s3, self._server = s3, _server(s3)
        own = () if user is None else (USERS, user)
        self._prefix = "".join(f"{part}/" for part in (s3.prefix, *own) if part)

    def __str__(self) -> str:
        return f"s3://{self._s3.bucket}/{self._prefix}".rstrip("/")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            from obstore import exceptions
        except ImportError:
            raise SpaceKernelsError(
                "A store on S3 needs the obstore package.", "Run: pip install 'space-kernels[s3]'"
            ) from None
        try:
            yield
        except (exceptions.BaseError, OSError) as error:
            refusals = exceptions.PermissionDeniedError, exceptions.UnauthenticatedError
            if isinstance(error, refusals) or _brief(error) in _BAD_KEYS:
                self._server.login.refused()
                source = "`credentials`" if self._s3.credentials else "its AWS_* variables"
                raise SpaceKernelsError(
                    f"The store {self._s3} refused the daemon's credentials: {_brief(error)}.",
                    f"Check {source}, and that they may list, get, put and delete there. "
                    "Keys that expire are renewed only through `credentials` under [snapshots].",
                ) from error
            if "NoSuchBucket" in str(error):
                raise SpaceKernelsError(
                    f"There is no bucket {self._s3.bucket}.",
                    "Create it, or correct `store` under [snapshots].",
                ) from error
            raise Outage(
                f"The store {self._s3} cannot be reached: {_brief(error)}.",
                "Nothing is lost. Try again when it is back, or check `endpoint` and `region`.",
            ) from error

    def get(self, name: str, *, bulk: bool = False) -> Versioned | None:
        with self._explained():
            try:
                found = (self._server.bulk if bulk else self._server.quick).get(self._prefix + name)
            except FileNotFoundError as error:
                if "NoSuchBucket" in str(error):
                    raise
                return None
            version = found.meta["e_tag"] or ""
            return Versioned(bytes(found.bytes()), version)

    def put(self, name: str, data: bytes, *, bulk: bool = False) -> None:
        with self._explained():
            client = self._server.bulk if bulk else self._server.quick
            client.put(self._prefix + name, data, use_multipart=False)

    def swap(self, name: str, data: bytes, version: str | None) -> str | None:
        """Writes only over that version, or with None only a new object. Gives the new version.

        None means that the object is not as expected, which a repeat of this very write can cause.
        """
        self.check()
        return self._swap(name, data, version)

    def _swap(self, name: str, data: bytes, version: str | None) -> str | None:
        mode: PutMode = "create" if version is None else {"e_tag": version}
        with self._explained():
            from obstore.exceptions import AlreadyExistsError, PreconditionError

            try:
                return self._server.quick.put(self._prefix + name, data, mode=mode)["e_tag"]
            except (AlreadyExistsError, PreconditionError):
                return None

    def check(self) -> None:
        """Some servers accept a condition and ignore it, which would let two hosts hold a lease."""
        if self._server.checked:
            return
        name = f"checks/{secrets.token_hex(8)}"
        self._swap(name, b"1", None)
        first = self.get(name)
        second = first and self._swap(name, b"2", first.version)
        wrongly = first and (self._swap(name, b"3", first.version) or self._swap(name, b"4", None))
        self.delete([name])
        if wrongly or not second:
            raise SpaceKernelsError(
                f"The server of {self._s3} does not enforce conditional writes, so it could not "
                "keep a kernel from running on two hosts.",
                "Use one that honours If-Match and If-None-Match on PUT, or a local folder.",
            )
        self._server.checked = True

    def list(self, kind: str, *, bulk: bool = False) -> dict[str, Listed]:
        """All that is below `kind`, by the rest of its name."""
        start = f"{self._prefix}{kind}/"
        with self._explained():
            found = (self._server.bulk if bulk else self._server.quick).list(start).collect()
        return {
            each["path"].removeprefix(start): Listed(each["size"], each["e_tag"] or "")
            for each in found
        }

    def folders(self, kind: str) -> set[str]:
        with self._explained():
            found = self._server.bulk.list_with_delimiter(self._prefix + kind)
        return {path.rstrip("/").rpartition("/")[2] for path in found["common_prefixes"]}

    def delete(self, names: Iterable[str]) -> None:
        if paths := [self._prefix + name for name in names]:
            with self._explained():
                (self._server.bulk if len(paths) > 1 else self._server.quick).delete(paths)


def _brief(error: Exception) -> str:
    text = str(error)
    if code := re.search(r"<Code>(\w+)</Code>", text):
        return code[1]
    return text.partition("\n")[0].rpartition(" - ")[2][:200]
