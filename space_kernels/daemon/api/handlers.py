"""The calls of the daemon's private API. Each acts on the caller's own kernels and store."""

import asyncio
import base64
import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from tornado import web

from space_kernels.base import files
from space_kernels.base.revision import revision
from space_kernels.config import kernelspecs
from space_kernels.daemon.api.idle_exit import Activity
from space_kernels.daemon.api.transport import Exchange
from space_kernels.daemon.cluster.ownership import Need
from space_kernels.daemon.daemon import Host
from space_kernels.daemon.kernel.kernel import Kernel
from space_kernels.daemon.kernel.lifecycle import Event
from space_kernels.daemon.users import permissions
from space_kernels.daemon.users.permissions import Limits
from space_kernels.daemon.workspace.local import Launch
from space_kernels.daemon.workspace.remote import Porters
from space_kernels.errors import BadInput, NotFound, NotPermitted, SpaceKernelsError
from space_kernels.images.library import Library
from space_kernels.protocol import fileserver
from space_kernels.protocol.fileserver import place_of

_Line = Annotated[str, Meta(pattern=r"\A[^\x00-\x1f\x7f\ud800-\udfff]{1,256}\Z")]
_Label = Annotated[str, Meta(pattern=r"\A[^\ud800-\udfff]{0,4096}\Z")]
_Labels = Annotated[dict[_Line, _Label], Meta(max_length=32)]
_Port = Annotated[int, Meta(ge=0, le=65535)]
_PIECE = 2**19


class Call(Exchange):
    def _only_for_the_admin(self, what: str) -> None:
        if self._public:
            raise NotPermitted(f"On a shared daemon, only the admin can {what}.", "Ask them.")

    # The daemon.

    async def _call_status(self) -> dict[str, Any]:
        offered = self._public and permissions.offered_profiles(self._host.config(), self._caller)
        pools = {
            name: {"size": pool.size, "pids": [each.vm.process.pid for each in pool.ready]}
            for name, pool in self._host.pools.items()
            if offered is False or name in offered
        }
        kernels = len(await self._call_list())
        return {"pid": os.getpid(), "revision": revision(), "kernels": kernels, "pools": pools}

    async def _call_drain(self) -> None:
        self._only_for_the_admin("drain or stop it")
        await self._host.suspend_all()
        await asyncio.gather(*(each.roaming.hand_back() for each in self._host.services.values()))

    async def _call_shutdown(self) -> None:
        self._only_for_the_admin("drain or stop it")
        await self._host.suspend_all()
        self._activity.finished.set()

    async def _call_prepare(self, profile: str, recheck_host: bool = False) -> None:
        """Build the profile's template if need be, and fill its pool."""
        if recheck_host:
            self._only_for_the_admin("choose the VMM")
            self._host.templates.forget_choice()
        config = self._host.config()
        found = permissions.profile_for(config, self._caller, profile)
        await (await self._host.pool(config, found, self._progress)).fill()

    async def _call_kernelspecs(self) -> dict[str, Any]:
        config, library, specs = self._host.config(), Library(self._host.paths.images), {}
        for name, profile in permissions.offered_profiles(config, self._caller).items():
            image, pool = library.find(profile.image), self._host.pools.get(name)
            language = image.manifest.kernel.language if image else "python"
            emulated = (pool.template.vmm.name if pool else config.vmm) == "qemu"
            specs[name] = kernelspecs.kernelspec(profile, language, emulated=emulated)
        return specs

    async def _call_watch(self) -> None:
        """The response stays open, with a line for each thing that happens to a kernel."""
        watchers = self._service.watchers

        async def watch() -> None:
            watchers.append(self._say)
            await self._until_hung_up_or(self._activity.finished)
            watchers.remove(self._say)

        self._afterwards = watch

    async def _call_porter(self, name: _Label, version: int) -> None:
        """The connection then leaves HTTP, and is the caller's porter's."""
        porters = self._service.workspaces
        if version != fileserver.VERSION or not isinstance(porters, Porters):
            raise BadInput(
                "This daemon does not understand that porter.",
                "Install the same release of space-kernels as the daemon has.",
            )

        async def hand_over() -> None:
            if not self._stream.closed():
                with contextlib.closing(self.detach()) as stream:
                    porters.add(name, stream.socket.dup())

        self._afterwards = hand_over

    # Kernels, and their leases.

    async def _call_list(self) -> list[dict[str, Any]]:
        services = [self._service] if self._public else self._host.services.values()
        return [
            _described(kernel) | ({"user": each.user} if self._host.paths.system else {})
            for each in services
            for kernel in each.kernels.values()
        ]

    async def _call_describe(self, kernel: str) -> dict[str, Any]:
        return _described(self._service.find(kernel))

    async def _call_start(
        self,
        kernel: _Line,
        key: _Line,
        profile: str,
        launch: Launch,
        lasting: bool = False,
        labels: _Labels | None = None,
        limits: Limits | None = None,
    ) -> dict[str, Any]:
        service = self._service = self._host.service_for(self._caller)
        if kernel in service.kernels:
            return await self._call_attach(kernel)
        started = await service.start(
            kernel, key, profile, launch, self._progress, limits or Limits(), labels or {}
        )
        started.record.lasting = lasting
        return self._lease(started)

    async def _call_attach(self, kernel: str) -> dict[str, Any]:
        """Take the lease of a kernel that has outlived its daemon or its client."""
        self._service = self._host.service_for(self._caller)
        if not (found := self._service.kernels.get(kernel)):
            raise NotFound(f"Kernel {kernel!r} is gone.", "Start another.")
        await found.keeper.for_a_client()
        if found.on_exit or found.is_starting:
            raise SpaceKernelsError(f"Kernel {kernel!r} has a client.", "Start another.")
        self._service.show_to_caller(found)
        return self._lease(found)

    def _lease(self, kernel: Kernel) -> dict[str, Any]:
        """The response stays open. It reports each exit, and lets the kernel go when it closes."""

        def report_exit(run: int, code: int) -> None:
            self._say(run=run, exit=code)

        async def hold() -> None:
            if kernel.exit_code is not None:
                report_exit(kernel.run, kernel.exit_code)
            with self._activity.during_call():
                await self._until_hung_up_or(kernel.stopped)
                await self._service.release(kernel)

        kernel.on_exit, self._afterwards = report_exit, hold
        kernel.client = self._caller.pid
        kernel.caretaker.attended()
        if kernel.body.sandbox:
            kernel.update_note()
        return _launched(kernel)

    async def _call_mark(
        self, kernel: str, lasting: bool | None = None, labels: _Labels | None = None
    ) -> None:
        found = self._service.find(kernel)
        async with found.keeper.holding(Need.RECORD):
            found.record.lasting = found.record.lasting if lasting is None else lasting
            found.record.labels = found.record.labels if labels is None else labels
            await found.remember()

    async def _call_restart(self, kernel: str, launch: Launch) -> dict[str, Any]:
        found = self._service.find(kernel)
        await self._service.restart(found, launch)
        return _launched(found)

    async def _call_signal(
        self, kernel: str, number: Annotated[int, Meta(ge=0, le=64)], leaving: bool
    ) -> None:
        if found := self._service.kernels.get(kernel):
            found.reactions.signal(number, leaving=leaving)

    async def _call_release(self, kernel: str) -> None:
        if found := self._service.kernels.get(kernel):
            await self._service.stop(found)

    async def _call_stop(self, kernel: str) -> None:
        found = self._service.find(kernel)
        await found.keeper.fetch()
        await self._service.stop(found)

    async def _call_connection(self, kernel: str) -> dict[str, Any]:
        found = self._service.find(kernel)
        self._service.show_to_caller(found)
        return _connection_info(found)

    async def _call_connect(self, kernel: str) -> str:
        info = await self._call_connection(kernel)
        path = Path(info["ip"]).with_name("kernel.json")
        files.write_atomically(path, json.dumps(info).encode())
        os.chown(path, self._caller.uid, -1)
        return str(path)

    async def _call_moved(self, old: str, new: str, porter: str = "") -> None:
        """Another of the user's servers can have other files at the same path."""
        every = (
            kernel.follow_move(old, new)
            for kernel in self._service.kernels.values()
            if (share := kernel.record.blueprint.share)
            and place_of(share.porter) == place_of(porter)
        )
        for result in await asyncio.gather(*every, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    # Snapshots.

    async def _call_pause(self, kernel: str) -> None:
        await self._halt(kernel, Event.PAUSE)

    async def _call_suspend(self, kernel: str) -> None:
        await self._halt(kernel, Event.SUSPEND)

    async def _halt(self, kernel: str, event: Event) -> None:
        if (found := self._service.find(kernel)).keeper.elsewhere:
            await found.keeper.fetch()
        await found.apply(event)

    async def _call_resume(self, kernel: str) -> None:
        await self._service.find(kernel).apply(Event.RESUME)

    async def _call_checkpoint(self, kernel: str, name: str | None = None) -> dict[str, Any]:
        if name is not None and not (name.strip() and name.isprintable() and len(name) <= 200):
            raise BadInput(f"{name!r} cannot name a snapshot.", "Use a short line of text.")
        found = self._service.find(kernel)
        if name and self._public:
            await self._service.allowance.require_snapshot_space()
        summary = await found.apply(Event.CHECKPOINT, name)
        return {**msgspec.to_builtins(summary), "frozen_seconds": found.body.frozen_for}

    async def _call_snapshots(self, kernel: str | None = None) -> Any:
        await self._service.archive.tidied()
        return msgspec.to_builtins(await self._service.snapshots(kernel))

    async def _call_rollback(self, kernel: str, snapshot: str) -> str:
        return await self._service.roll_back(self._service.find(kernel), snapshot)

    async def _call_fork(
        self,
        kernel: str,
        snapshot: str | None = None,
        count: Annotated[int, Meta(ge=1, le=64)] = 1,
    ) -> list[str]:
        forks = await self._service.fork(kernel, snapshot, count)
        if self._hung_up.is_set():  # they are lasting, and nobody would learn their ids
            await asyncio.gather(*map(self._call_release, forks))
        return forks

    async def _call_export_disk(self, snapshot: str) -> int:
        """Gives the disk's size. Its data comes first, for the caller to write with its rights."""
        with tempfile.TemporaryDirectory(dir=self._host.paths.vms) as folder:
            disk = Path(folder) / "disk"
            await asyncio.to_thread(self._service.archive.export_disk, snapshot, disk)
            with disk.open("rb") as file:
                for start, end in files.data_extents(file.fileno()):
                    for offset in range(start, end, _PIECE):
                        data = os.pread(file.fileno(), min(_PIECE, end - offset), offset)
                        await asyncio.wait(
                            [self._say(progress=[offset, base64.b64encode(data).decode()])]
                        )
                        if self._stream.closed():
                            raise SpaceKernelsError("The caller hung up.", "Try again.")
            return disk.stat().st_size

    async def _call_rotate_key(self, to: str | None = None) -> None:
        self._only_for_the_admin("change keys")
        await asyncio.to_thread(self._service.archive.rotate_key, to)

    # The network.

    async def _call_egress_log(self, kernel: str) -> list[str]:
        return [str(each) for each in self._service.find(kernel).body.uplink.decisions]

    async def _call_egress_decisions(self, kernel: str) -> list[dict[str, Any]]:
        found = self._service.find(kernel)
        decisions = found.body.uplink.decisions
        remedies = {each.remedy for each in decisions}
        standings = {
            remedy: self._service.allowance.standing_of(found, remedy) for remedy in remedies
        }
        return [
            {"time": each.time, "outcome": each.outcome, "what": each.what, "reason": each.reason}
            | {"rule": each.remedy, **standings[each.remedy]}
            for each in decisions
        ]

    async def _call_egress_rule(self, kernel: str, rule: str, allow: bool) -> None:
        await self._service.allowance.add_rule(self._service.find(kernel), rule, allow=allow)

    async def _call_forward(self, kernel: str, port: _Port, host_port: _Port = 0) -> int:
        self._only_for_the_admin("forward a port, since every user of the host could reach it")
        return await self._service.find(kernel).forward(port, host_port)

    async def _call_secret_set(
        self, name: str, value: Annotated[str, Meta(pattern=r"\A([0-9a-f]{2})*\Z")]
    ) -> None:
        await asyncio.to_thread(self._service.allowance.set_secret, name, bytes.fromhex(value))

    async def _call_secret_list(self) -> list[str]:
        return await asyncio.to_thread(self._service.archive.secrets().names)

    async def _call_secret_remove(self, name: str) -> None:
        await asyncio.to_thread(self._service.archive.secrets().remove, name)


def _connection_info(kernel: Kernel) -> dict[str, Any]:
    signing = {"key": kernel.record.key, "signature_scheme": "hmac-sha256"}
    return kernel.relay.sockets.addresses | signing


def _launched(kernel: Kernel) -> dict[str, Any]:
    warning = kernel.body.template.warning if kernel.body.template else None
    return {"connection": _connection_info(kernel), "run": kernel.run, "warning": warning}


def _described(kernel: Kernel) -> dict[str, Any]:
    record, sandbox = kernel.record, kernel.body.sandbox
    return {
        "id": kernel.id,
        "profile": record.blueprint.profile.name,
        "state": kernel.state,
        "vmm": record.blueprint.vmm,
        "emulated": record.blueprint.vmm == "qemu",
        "pid": sandbox.vm.process.pid if sandbox else None,
        "created": record.created,
        "busy": kernel.busy,
        "lasting": record.lasting,
        "attached": bool(kernel.on_exit) or kernel.is_starting,
        "exited": kernel.exit_code is not None,
        "labels": record.labels,
    } | kernel.keeper.elsewhere


def application(host: Host, activity: Activity, *, public: bool = False) -> web.Application:
    """On the `public` socket each caller is identified, and sees only what is theirs."""
    route = (r"/v1/(\w{1,40})", Call, {"host": host, "activity": activity, "public": public})
    return web.Application([route], log_function=lambda handler: None)
