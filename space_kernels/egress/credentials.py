"""Puts a kernel's secrets into a request, and says where a placeholder was left instead."""

import asyncio
import contextlib
import datetime
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from space_kernels.base.aws_keys import AwsKeys
from space_kernels.egress import aws_signing, masking, places
from space_kernels.egress.aws_chunks import ChunkSigner
from space_kernels.egress.decisions import Refusal
from space_kernels.egress.masking import Mask
from space_kernels.egress.messages import Headers, Outgoing, Request
from space_kernels.egress.places import IN_HEADER, IN_PATH, IN_QUERY, Place
from space_kernels.egress.policy import Destination
from space_kernels.egress.secret_source import Source
from space_kernels.egress.secret_store import SecretStore
from space_kernels.egress.secrets import AWS_KEY, PLACEHOLDER_START, Secret, placeholder
from space_kernels.errors import SpaceKernelsError

# A value is far longer than its placeholder, which a guest can repeat.
_MOST_ADDED = 256 * 1024
_LARGE_BODIES_AT_ONCE = 2


class Credentials:
    """The secrets of one kernel. `secrets` gives those of its profile as the config now has it."""

    def __init__(
        self,
        secrets: Callable[[], Iterable[Secret]] = tuple,
        store: Callable[[], SecretStore] | None = None,
    ) -> None:
        self._secrets, self._store = secrets, store
        self._sources: dict[Secret, Source] = {}
        self.room_for_bodies = asyncio.Semaphore(_LARGE_BODIES_AT_ONCE)

    def use(self, to: Destination, request: Request, *, verified: bool) -> "Use":
        """Only a request that goes over `verified` TLS gets any."""
        secrets = list(self._secrets())
        self._sources |= {s: Source(s, self._store) for s in secrets if s not in self._sources}
        current = [self._sources[secret] for secret in secrets]
        # A server can echo what it was given before the config changed.
        known = [source for source in self._sources.values() if source.secret.belongs_to(to)]
        return Use(current, known, to, request, verified)


class Use:
    """The secrets' part in one request and its reply."""

    def __init__(
        self,
        sources: list[Source],
        known: list[Source],
        to: Destination,
        request: Request,
        verified: bool,
    ) -> None:
        self._sources, self._known, self._to, self._request = sources, known, to, request
        self._usable = [source for source in sources if verified and source in known]
        self._verified = verified
        self._in_body = places.of_body(request.get(b"content-type"))
        self._signature = None
        if sources:
            self._signature = aws_signing.read_signature(request.target, request.fields)
        self._signer: Source | None = None
        self._keys: AwsKeys | None = None
        self._echoes: list[bytes] = []
        self._added = 0
        self.names: list[str] = []
        self.chunks: ChunkSigner | None = None

    @property
    def watches(self) -> bool:
        return bool(self._sources)

    @property
    def needs_body(self) -> str | None:
        """Why the whole body must be here before any of the request is sent."""
        signature = self._signature
        if not self._request.has_body or (signature and signature.payload):
            return None
        for secret in (source.secret for source in self._usable):
            if secret.sign and signature:
                return f"to sign it with {secret.name}"
            if self._in_body.name in secret.places:
                return f"to put {secret.name} in {self._in_body.words}"
        return None

    async def fill(self, request: Outgoing) -> None:
        """Reads what the request needs, and what its reply must not show."""
        await self._prepare_to_sign(request)
        path, mark, query = request.target.partition("?")
        request.target = path + mark + (await self._swap(IN_QUERY, query.encode())).decode()
        request.headers = [(n, await self._swap(IN_HEADER, v)) for n, v in request.headers]
        if request.body:
            request.body = await self._swap(self._in_body, request.body)
        for source in self._known:
            if not source.was_read and source in self._sources:
                with contextlib.suppress(SpaceKernelsError):
                    await source.read()

    async def _swap(self, place: Place, data: bytes) -> bytes:
        for source in self._usable:
            if place.name in source.secret.places and (n := place.count(data, source.placeholder)):
                value = await source.read()
                self._added += n * len(place.encode(value))
                if self._added > _MOST_ADDED:
                    reason = f"it holds {source.secret.name} too many times: over 256 KiB of it"
                    raise Refusal(reason, status=413)
                data = place.swap(data, source.placeholder, value)
                self._note(source)
        return data

    def _note(self, source: Source) -> None:
        if source.secret.name not in self.names:
            self.names.append(source.secret.name)

    async def _prepare_to_sign(self, request: Outgoing) -> None:
        """A request that other keys signed, such as those of an assumed role, is left alone."""
        signature, signers = self._signature, [each for each in self._sources if each.secret.sign]
        if not signature or not signers:
            return
        if not aws_signing.load_botocore.cache_info().currsize:
            await asyncio.to_thread(aws_signing.load_botocore)
        sent = replace(request, headers=self._request.fields)
        self._signer = next((s for s in signers if signature.made_with(s.placeholder, sent)), None)
        if not self._signer or self._signer not in self._usable:
            return
        signature.remove_from(request, _now())
        secret, keys = self._signer.secret, await self._signer.aws_keys()
        self._note(self._signer)
        if not keys.id:
            key_id, token = [
                (await self._swap(IN_HEADER, each.encode())).decode(errors="replace")
                for each in (signature.key_id, signature.token)
            ]
            if PLACEHOLDER_START in key_id:
                raise SpaceKernelsError(
                    f"{secret.name} holds no access key id, and none is set for this host.",
                    f"Make {secret.key_id_name} a secret with the same hosts, or put it in `env`.",
                )
            keys = replace(keys, id=key_id, token=token or None)
        self._keys = keys

    def sign(self, request: Outgoing) -> None:
        """Nothing in the request may change after this."""
        if self._signature and (keys := self._keys):
            value, self.chunks = self._signature.renew(request, keys, _now())
            # When S3 refuses a signature, it quotes the request in hex too.
            quoted = keys.token.encode().hex(" ").encode() if keys.token else value
            self._echoes = [value, quoted, quoted.upper()]

    def values(self, *, in_a_file: bool = False) -> list[bytes]:
        """What a reply must not show. A server can echo what an earlier request gave it."""
        # A stored object is no echo of AWS's keys, and must keep the bytes of its checksum.
        spared = {name for each in self._known for name in each.secret.aws_names if in_a_file}
        return [v for each in self._known if each.secret.name not in spared for v in each.values]

    def mask(self, others: list[bytes], *, in_a_file: bool = False) -> Mask | None:
        values = others + self.values(in_a_file=in_a_file)
        return Mask(values, self._echoes) if values else None

    def restore_links(self, headers: Headers) -> Headers:
        """A link with the placeholder still works on the secret's hosts. Asterisks would not."""
        for source in self._known:
            for value in source.values if places.QUERY in source.secret.places else ():
                headers = [
                    (name, masking.swap_back(text, value, source.placeholder))
                    if name.lower() in (b"location", b"link")
                    else (name, text)
                    for name, text in headers
                ]
        return headers

    def left_in(self, request: Outgoing) -> list[str]:
        """A sentence or two about each placeholder that goes out as it is."""
        if not self._sources:
            return []
        if not self._keys and (unsigned := self._unsigned()):
            return [unsigned]
        path, _, query = request.target.encode().partition(b"?")
        parts = [(IN_PATH, path), (IN_QUERY, query), (self._in_body, request.body or b"")]
        parts += [(IN_HEADER, value) for _, value in request.headers]
        return list(dict.fromkeys(text for part in parts for text in self._left(*part)))

    def left_in_body(self, data: bytes) -> Iterator[str]:
        return self._left(self._in_body, data)

    def _left(self, place: Place, data: bytes) -> Iterator[str]:
        for source in self._sources:
            key_id = source.secret.key_id_name
            if (
                place is self._in_body
                and source.secret.sign
                and placeholder(key_id).encode() in data
            ):
                yield (
                    f"had the placeholder of {key_id} in its body. A presigned link or form from a "
                    "kernel is signed with placeholders, and its receiver cannot use it. "
                    "Make it on the host, as with: aws s3 presign s3://BUCKET/KEY"
                )
            if place.count(data, source.placeholder):
                name, why = source.secret.name, self._why_not(source.secret, place)
                yield f"had the placeholder of {name} in {place.words}, not its value. {why}"

    def _unsigned(self) -> str | None:
        request, signed = self._request, self._signature
        said = request.target.encode() + request.get(b"authorization")
        for secret in (source.secret for source in self._sources):
            if not (secret.sign or secret.name.endswith(AWS_KEY)):
                continue
            is_meant = (
                self._signer.secret is secret
                if self._signer
                else placeholder(secret.key_id_name).encode() in said
                or (signed and not secret.sign and secret.belongs_to(self._to))
            )
            if is_meant:
                why = self._why_not_here(secret) or _why_not_signed(secret, signed is not None)
                return f"was signed with the placeholder of {secret.name}, not its value. {why}"
        return None

    def _why_not_here(self, secret: Secret) -> str | None:
        if not secret.belongs_to(self._to):
            return f"It goes only to {', '.join(map(str, secret.hosts))} ({secret.setting}.hosts)."
        return None if self._verified else "A secret is used only over HTTPS."

    def _why_not(self, secret: Secret, place: Place) -> str:
        if why := self._why_not_here(secret):
            return why
        if secret.sign:
            return "This key only signs requests, and is never sent."
        if not place.name:
            return "A secret can go only in a header, a query, a form or a JSON body."
        if place.name in secret.places:
            return "It follows an unfinished escape, or the body is signed."
        wanted = json.dumps([*secret.places, place.name])
        return f"To allow it there, set {secret.setting}.places = {wanted} in config.toml."


def _why_not_signed(secret: Secret, is_version_4: bool) -> str:
    if not secret.sign:
        return f'To sign on the host, set {secret.setting}.sign = "aws" in config.toml.'
    if is_version_4:
        return "The signature does not fit the request, so the host did not sign it."
    return 'The host signs only Version 4. For boto3, pass Config(signature_version="s3v4").'


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)
