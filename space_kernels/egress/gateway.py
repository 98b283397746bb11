"""One kernel's way out: its DNS, its proxy, and the ports forwarded into it."""

import asyncio
import contextlib
import functools
import logging
import socket
import struct
from collections.abc import Callable, Coroutine
from dataclasses import replace
from ipaddress import IPv4Address
from typing import Any

from space_kernels.egress import connection, inbound, resolver
from space_kernels.egress.access import Access
from space_kernels.egress.addresses import Kind
from space_kernels.egress.authority import Authority
from space_kernels.egress.credentials import Credentials
from space_kernels.egress.decisions import Decision, Decisions, OnBlocked, Refusal, inert
from space_kernels.egress.dialer import Dialer
from space_kernels.egress.package_index import PackageIndex
from space_kernels.egress.policy import Destination, Policy
from space_kernels.egress.route import Context, Route
from space_kernels.egress.settings import Settings
from space_kernels.egress.streams import Tcp, Throttle, accept, both, ready
from space_kernels.egress.transfer import copy
from space_kernels.errors import SpaceKernelsError
from space_kernels.netns import layout
from space_kernels.netns.namespaces import Namespace

_SO_ORIGINAL_DST = 80
_CONNECTIONS_A_SECOND, _QUERIES_A_SECOND = 400, 1000
_QUERIES_AT_ONCE = 64
_DNS_IDLE_SECONDS = 10


class Gateway:
    """Serves from the moment it is made, which must be inside the event loop."""

    def __init__(
        self,
        namespace: Namespace,
        *,
        policy: Policy,
        settings: Settings,
        authority: Authority,
        secrets: Credentials,
        on_blocked: OnBlocked,
        index: PackageIndex | None = None,
        state: bytes | None = None,
    ) -> None:
        self._namespace, self._most_connections = namespace, settings.max_connections
        self._stand_ins = resolver.StandIns(state)
        self._public_block = settings.public_stand_ins
        self._decisions = Decisions(on_blocked)
        self._context = Context(
            Access(policy, settings.hosts, index),
            authority,
            secrets,
            self._decisions,
            Dialer(settings, index),
            Throttle(settings.bandwidth),
        )
        self._arrivals = Throttle(_CONNECTIONS_A_SECOND)
        self._queries = Throttle(_QUERIES_A_SECOND)
        self._connections: set[asyncio.Task[None]] = set()
        self._routes: dict[asyncio.Task[Any], Route] = {}
        self._forwards: dict[socket.socket, int] = {}
        self._servers = [
            asyncio.create_task(self._answer_datagrams()),
            asyncio.create_task(self._listen(namespace.listener, self._serve_guest)),
        ]

    @property
    def policy(self) -> Policy:
        return self._context.access.policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        self.follow(policy, self._context.access.index)

    def follow(self, policy: Policy, index: PackageIndex | None) -> None:
        """Cuts the connections that they no longer allow."""
        self._context.access = replace(self._context.access, policy=policy, index=index)
        self._context.dialer.index = index
        for task, route in list(self._routes.items()):
            try:
                route.check()
            except Refusal as refusal:
                self._decisions.refused(str(route), refusal)
                del self._routes[task]
                task.cancel()

    @property
    def log(self) -> list[Decision]:
        """The latest decisions, oldest first. `str` gives each one's line."""
        return list(self._decisions.log)

    @property
    def connected_to(self) -> list[str]:
        return [inert(str(route)) for route in self._routes.values()]

    def state(self) -> bytes:
        """For the gateway of any VM that is restored from this one."""
        return self._stand_ins.state()

    async def forward(self, guest_port: int, host_port: int = 0) -> int:
        """Exposes a guest port on the host's loopback, and returns the host's port."""
        if not 0 < guest_port < 65536 or not 0 <= host_port < 65536:
            raise SpaceKernelsError("That is not a port.", "Give a number from 1 to 65535.")
        for listener, forwarded in self._forwards.items():
            if forwarded == guest_port and host_port in (0, listener.getsockname()[1]):
                return int(listener.getsockname()[1])
        try:
            listener = socket.create_server(("127.0.0.1", host_port))
        except OSError as error:
            raise SpaceKernelsError(
                f"Cannot listen on port {host_port} of this host: {error.strerror}.",
                "Choose another port, or leave it out to get a free one.",
            ) from error
        listener.setblocking(False)
        self._forwards[listener] = guest_port
        serve = functools.partial(self._serve_forwarded, guest_port)
        self._servers.append(asyncio.create_task(self._listen(listener, serve)))
        return int(listener.getsockname()[1])

    async def dial(self, port: int, on_use: Callable[[], None]) -> inbound.Join:
        """Connects to a guest port for one caller, with no port on the host."""
        if len(self._connections) >= self._most_connections:
            raise SpaceKernelsError(
                f"The kernel has {self._most_connections} connections, which is max_connections.",
                "Close some, and try again.",
            )
        guest = await inbound.dial_for_user(self._namespace, port)

        def join(connection: socket.socket | None) -> None:
            if not connection or self._servers[0].done():  # the VM has gone meanwhile
                guest.close(reset=True)
                if connection:
                    connection.close()
                return
            caller = Tcp(connection)
            task = asyncio.create_task(inbound.carry(caller, guest, self._context.throttle, on_use))
            self._connections.add(task)
            for end in (caller, guest):
                task.add_done_callback(functools.partial(self._ended, end))

        return join

    async def close(self) -> None:
        """Cuts every connection. The namespace stays open."""
        tasks = [*self._servers, *self._connections]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        while self._forwards:
            self._forwards.popitem()[0].close()
        self._context.dialer.close()

    async def _listen(
        self, listener: socket.socket, serve: Callable[[Tcp], Coroutine[Any, Any, None]]
    ) -> None:
        while True:
            await self._arrivals.take(1)
            peer = Tcp(await accept(listener))
            if len(self._connections) >= self._most_connections:
                reason = f"the kernel has {self._most_connections} open, which is max_connections"
                self._decisions.refused("a connection", Refusal(reason))
                peer.close(reset=True)
                continue
            task = asyncio.create_task(serve(peer))
            self._connections.add(task)
            task.add_done_callback(functools.partial(self._ended, peer))

    def _ended(self, peer: Tcp, task: asyncio.Task[None]) -> None:
        self._connections.discard(task)
        error = None if task.cancelled() else task.exception()
        peer.close(reset=task.cancelled() or error is not None)
        if error and not isinstance(error, OSError | Refusal | SpaceKernelsError):
            logging.getLogger(__name__).error("A kernel's connection failed", exc_info=error)

    async def _serve_guest(self, guest: Tcp) -> None:
        original = guest.socket.getsockopt(socket.SOL_IP, _SO_ORIGINAL_DST, 16)
        port, packed = struct.unpack_from("!2xH4s", original)
        if port == layout.DNS_PORT:
            return await self._answer_stream(guest)
        address, task = IPv4Address(packed), asyncio.current_task()
        assert task
        name = self._stand_ins.name_at(address)
        to, is_inner = Destination(name or address, port), address in resolver.STAND_INS
        route = Route(self._context, to, seems_public=bool(name) and not is_inner)
        self._routes[task] = route
        try:
            is_stand_in = is_inner or address in (self._public_block or ())
            if not name and (is_stand_in or str(address) == layout.GATEWAY_ADDRESS):
                raise Refusal("no name that was looked up has this address")
            await connection.serve(route, guest)
            return route.close()
        except Refusal as refusal:
            self._decisions.refused(str(route), refusal)
            raise
        finally:
            self._routes.pop(task, None)
            route.close(reset=True)

    async def _serve_forwarded(self, port: int, client: Tcp) -> None:
        try:
            guest = await inbound.dial_guest(self._namespace, port)
        except inbound.NoRelay as error:
            self._decisions.refused(f"Forwarding to port {port}", Refusal(str(error), status=502))
            raise
        throttle, is_cut = self._context.throttle, True
        try:
            await both(copy(client, guest, throttle), copy(guest, client, throttle))
            is_cut = False
        finally:
            guest.close(reset=is_cut)

    async def _answer_datagrams(self) -> None:
        server, room = self._namespace.dns_socket, asyncio.Semaphore(_QUERIES_AT_ONCE)

        async def answer(query: bytes, sender: tuple[str, int]) -> None:
            with contextlib.suppress(OSError):
                if reply := await resolver.answer(query, self._allows_name, self._stand_in_for):
                    server.sendto(reply, sender)

        async with asyncio.TaskGroup() as answers:
            while True:
                await ready(server)
                with contextlib.suppress(OSError):
                    query, sender = server.recvfrom(resolver.LONGEST_QUERY)
                    await room.acquire()
                    task = answers.create_task(answer(query, sender))
                    task.add_done_callback(lambda _: room.release())
                await self._queries.take(1)

    async def _answer_stream(self, guest: Tcp) -> None:
        while True:
            async with asyncio.timeout(_DNS_IDLE_SECONDS):
                if not await guest.peek():
                    return
                query = await guest.read_exactly(int.from_bytes(await guest.read_exactly(2)))
                reply = await resolver.answer(query, self._allows_name, self._stand_in_for)
                if not reply:
                    return
                await guest.write(len(reply).to_bytes(2) + reply)
            await self._queries.take(1)

    async def _stand_in_for(self, name: str) -> IPv4Address:
        """Only a public host gets a public one, so that a program's own check keeps its meaning."""
        if self._public_block:
            found = await self._context.dialer.locate(Destination(name, 443))
            if set(found.values()) <= {Kind.PUBLIC}:
                return self._stand_ins.address_of(name, self._public_block)
        return self._stand_ins.address_of(name)

    def _allows_name(self, name: str) -> bool:
        verdict = self._context.access.judge_name(name)
        if not verdict.allowed:
            self._decisions.refused(name, Refusal(verdict.reason, verdict.remedy))
        return verdict.allowed
