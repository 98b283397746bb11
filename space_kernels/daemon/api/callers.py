"""Finds out who is calling a system daemon: from the socket's peer, or from the Hub."""

import asyncio
import contextlib
import grp
import hashlib
import os
import pwd
import re
import socket
import struct
import time

import msgspec
from tornado import httpclient

from space_kernels.daemon.users.permissions import Caller
from space_kernels.errors import NotPermitted, SpaceKernelsError

_TRUSTED_SECONDS = 60
_OUTAGE_SECONDS = 600  # a Hub that restarts leaves its users' servers running
_MOST_REMEMBERED = 10_000
_Identity = tuple[str, frozenset[str]]


class _HubUser(msgspec.Struct):
    name: str
    kind: str = "user"
    groups: list[str] = []


def peer_of(connection: socket.socket) -> Caller:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return Caller(None, uid, pid)


def _unix_identity(uid: int) -> _Identity:
    try:
        account = pwd.getpwuid(uid)
    except KeyError:
        raise NotPermitted(
            f"The uid {uid} has no account on this host.",
            "Ask your admin to set system.hub, so that callers are known by their Hub token.",
        ) from None
    groups = set()
    for gid in os.getgrouplist(account.pw_name, account.pw_gid):
        with contextlib.suppress(KeyError):
            groups.add(grp.getgrgid(gid).gr_name)
    return account.pw_name, frozenset(groups)


async def _hub_identity(hub: str, token: str) -> _Identity:
    refused = NotPermitted(
        "The Hub does not know this caller's JUPYTERHUB_API_TOKEN as a user's.",
        "Run this from your own server on the Hub, or restart that server.",
    )
    if not re.fullmatch(r"[!-~]{1,4096}", token):
        raise refused
    try:
        response = await httpclient.AsyncHTTPClient().fetch(
            f"{hub}/user", headers={"Authorization": f"token {token}"}, follow_redirects=False
        )
        user = msgspec.json.decode(response.body, type=_HubUser)
    except (OSError, httpclient.HTTPClientError, msgspec.DecodeError) as error:
        if isinstance(error, httpclient.HTTPClientError) and error.code in (401, 403):
            raise refused from None
        raise SpaceKernelsError(
            f"The Hub at {hub} could not be asked who you are: {error}.",
            "Try again, or ask your admin to check system.hub.",
        ) from None
    if user.kind != "user" or not user.name:
        raise refused
    return user.name, frozenset(user.groups)


class Callers:
    def __init__(self) -> None:
        self._known: dict[tuple[str | None, bytes | int], tuple[float, _Identity]] = {}

    async def identify(self, peer: Caller, token: str, hub: str | None) -> Caller:
        """With a `hub`, a uid says nothing: in containers, every user may have the same one."""
        key = (hub, hashlib.sha256(token.encode()).digest() if hub else peer.uid)
        checked, identity = self._known.get(key, (0.0, None))
        if not identity or time.monotonic() - checked > _TRUSTED_SECONDS:
            try:
                identity = await (
                    _hub_identity(hub, token)
                    if hub
                    else asyncio.to_thread(_unix_identity, peer.uid)  # it may ask a directory
                )
            except NotPermitted:
                self._known.pop(key, None)
                raise
            except SpaceKernelsError:
                if not identity or time.monotonic() - checked > _OUTAGE_SECONDS:
                    raise
            else:
                self._known.pop(key, None)
                self._known[key] = time.monotonic(), identity
                if len(self._known) > _MOST_REMEMBERED:
                    del self._known[next(iter(self._known))]
        return Caller(identity[0], peer.uid, peer.pid, identity[1])
