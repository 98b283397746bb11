"""AWS Signature Version 4: reads the one that a guest made, and makes another with the real keys.

The guest's signature says which key it meant, and which region, service and headers to sign.
"""

import datetime
import functools
import hashlib
import hmac
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, quote, unquote_to_bytes

from space_kernels.base.aws_keys import AwsKeys
from space_kernels.egress import messages
from space_kernels.egress.aws_chunks import ChunkSigner
from space_kernels.egress.decisions import Refusal
from space_kernels.egress.messages import Headers, Outgoing
from space_kernels.errors import SpaceKernelsError

_ALGORITHM, _UNSIGNED, _TIME = "AWS4-HMAC-SHA256", "UNSIGNED-PAYLOAD", "%Y%m%dT%H%M%SZ"
_SIGNED_CHUNKS = (f"STREAMING-{_ALGORITHM}-PAYLOAD", f"STREAMING-{_ALGORITHM}-PAYLOAD-TRAILER")
_S3 = ("s3", "s3express", "s3-outposts", "s3-object-lambda")
_DATE, _TOKEN, _PAYLOAD = "x-amz-date", "x-amz-security-token", "x-amz-content-sha256"
_PARTS = ("credential", "signedheaders", "signature")
_IN_QUERY = {f"x-amz-{part}" for part in (*_PARTS, "algorithm", "expires")} | {_DATE, _TOKEN}
_CREDENTIAL = re.compile(r"([!-.0-~]+)/\d{8}/([\w.-]*)/([\w.-]+)/aws4_request", re.ASCII)


@dataclass(frozen=True)
class Signature:
    key_id: str
    region: str
    service: str
    names: frozenset[str]
    value: str
    time: datetime.datetime
    token: str
    # What stands for the body. With none, the body's own hash does.
    payload: str | None
    # In seconds, for a presigned URL.
    lifetime: int | None

    def made_with(self, key: bytes, sent: Outgoing) -> bool:
        """`sent` has all of the guest's headers, and its body unless there is a `payload`."""
        target = _without(sent.target, {"x-amz-signature"})
        request = self._request(sent, target, self.names, self.time)
        value = _sign(self._signer(AwsKeys("", key.decode())), request)
        return hmac.compare_digest(value.encode(), self.value.encode())

    def remove_from(self, request: Outgoing, now: datetime.datetime) -> None:
        """A presigned URL becomes a plain one, so no server logs a link that others could use."""
        if self.lifetime is not None:
            if (now - self.time).total_seconds() > self.lifetime:
                raise Refusal("its presigned URL has expired")
            request.target = _without(request.target, _IN_QUERY)
        names = [b"authorization", _DATE.encode(), _TOKEN.encode()]
        request.headers = messages.without(request.headers, names)

    def renew(
        self, request: Outgoing, keys: AwsKeys, now: datetime.datetime
    ) -> tuple[bytes, ChunkSigner | None]:
        """Gives the new signature, and what must sign the body's chunks if they have their own."""
        added = {_DATE: now.strftime(_TIME), _TOKEN: keys.token, _PAYLOAD: self.payload}
        request.headers = messages.without(request.headers, [_PAYLOAD.encode()])
        request.headers += [(name.encode(), text.encode()) for name, text in added.items() if text]
        # With the host signed, a server cannot use the signature at another.
        names = self.names | {"host", *added}
        signer, signed = self._signer(keys), self._request(request, request.target, names, now)
        value = _sign(signer, signed)
        header = (
            f"{_ALGORITHM} Credential={signer.scope(signed)}, "
            f"SignedHeaders={signer.signed_headers(signed.headers)}, Signature={value}"
        )
        request.headers.append((b"Authorization", header.encode()))
        if self.payload not in _SIGNED_CHUNKS:
            return value.encode(), None

        def sign_chunk(kind: str, *lines: str) -> str:
            start = (f"{_ALGORITHM}-{kind}", now.strftime(_TIME), signer.credential_scope(signed))
            return str(signer.signature("\n".join((*start, *lines)), signed))

        return value.encode(), ChunkSigner(value, sign_chunk)

    def _signer(self, keys: AwsKeys) -> Any:
        return load_botocore()(keys, self.service, self.region)

    def _request(
        self, request: Outgoing, target: str, names: frozenset[str], time: datetime.datetime
    ) -> Any:
        """Clients leave various characters unescaped, but sign the form that the server derives."""
        from botocore.awsrequest import AWSRequest

        path, _, query = target.partition("?")
        if self.service in _S3:
            path = "/".join(quote(unquote_to_bytes(part), "") for part in path.split("/"))
        pairs = parse_qsl(query, keep_blank_values=True)
        signed = AWSRequest(request.method, f"https://_{path}", params=pairs)
        for name, value in _texts(request.headers):
            if name in names:
                signed.headers[name] = value  # which adds to any of that name
        signed.context["timestamp"] = time.strftime(_TIME)
        signed.context["payload"] = self.payload or hashlib.sha256(request.body or b"").hexdigest()
        return signed


def read_signature(target: str, fields: Headers) -> Signature | None:
    found = dict(_texts(fields))
    algorithm, _, listed = found.get("authorization", "").partition(" ")
    payload, lifetime = found.get(_PAYLOAD), None
    try:
        if algorithm == _ALGORITHM:
            pairs = (each.strip().partition("=") for each in listed.split(","))
            found |= {f"x-amz-{name.lower()}": value for name, _, value in pairs}
        elif _ALGORITHM in target:
            found = {name.lower(): value for name, value in parse_qsl(target.partition("?")[2])}
            lifetime = int(found["x-amz-expires"])
        else:
            return None
        credential, names, value = (found[f"x-amz-{part}"] for part in _PARTS)
        time = datetime.datetime.strptime(found[_DATE], _TIME).replace(tzinfo=datetime.UTC)
    except (KeyError, ValueError):
        return None
    token = found.get(_TOKEN, "")
    # From a query, it could hold a line break, and it goes on in a header.
    if not (scope := _CREDENTIAL.fullmatch(credential)) or not re.fullmatch("[!-~]*", token):
        return None
    key_id, region, service = scope.groups()
    if lifetime is not None and service in _S3:
        payload = payload or _UNSIGNED
    signed = frozenset(names.split(";"))
    return Signature(key_id, region, service, signed, value, time, token, payload, lifetime)


@functools.cache
def load_botocore() -> Callable[[AwsKeys, str, str], Any]:
    """Gives what makes its signers. The first call blocks."""
    try:
        from botocore.auth import S3SigV4Auth, SigV4Auth
        from botocore.awsrequest import AWSRequest  # noqa: F401
        from botocore.credentials import Credentials
    except ImportError:
        raise SpaceKernelsError(
            'A secret with sign = "aws" needs the botocore package on the host.',
            "Run: pip install 'space-kernels[aws]'",
        ) from None

    def signer(keys: AwsKeys, service: str, region: str) -> Any:
        kind = S3SigV4Auth if service in _S3 else SigV4Auth
        made = kind(Credentials(keys.id, keys.secret), service, region)
        # The guest's client has chosen the headers, and the body may still be on its way.
        made.headers_to_sign = lambda request: request.headers
        made.payload = lambda request: request.context["payload"]
        return made

    return signer


def _sign(signer: Any, request: Any) -> str:
    """Not `add_auth`, which chooses its own time and logs the session token."""
    text = signer.string_to_sign(request, signer.canonical_request(request))
    return str(signer.signature(text, request))


def _texts(headers: Headers) -> list[tuple[str, str]]:
    return [(name.decode().lower(), value.decode(errors="replace")) for name, value in headers]


def _without(target: str, names: set[str]) -> str:
    path, _, query = target.partition("?")
    kept = [pair for pair in query.split("&") if pair.partition("=")[0].lower() not in names]
    return f"{path}?{'&'.join(kept)}" if any(kept) else path
