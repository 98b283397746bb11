"""The calls of the daemon's private API. Each acts on the caller's own kernels and store."""

import asyncio
import base64
import contextlib
import dataclasses
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from msgspec import UNSET
from tornado import web

from space_kernels.base import files
from space_kernels.base.revision import revision
from space_kernels.config import kernelspecs
from space_kernels.config.settings import Config
from space_kernels.daemon.api.history_handlers import HistoryHandlers, checked_name
from space_kernels.daemon.api.transport import Api
from space_kernels.daemon.kernel import work
from space_kernels.daemon.kernel.kernel import Attachment, Kernel
from space_kernels.daemon.kernel.lifecycle import Event, State
from space_kernels.daemon.users import folders, naming, permissions
from space_kernels.daemon.users.kernels import UserKernels
from space_kernels.daemon.vm.setting import remove_vm_folder
from space_kernels.daemon.workspace.remote import RemoteWorkspaces
from space_kernels.errors import BadInput, NotFound, NotPermitted, SpaceKernelsError
from space_kernels.images.library import Library
from space_kernels.protocol import calls
from space_kernels.protocol.fileserver import VERSION, place_of
from space_kernels.snapshots.store import Summary

_PIECE = 2**19


class Handlers(HistoryHandlers):
    def _only_for_the_admin(self, what: str) -> None:
        if self._public:
            raise NotPermitted(f"On a shared daemon, only the admin can {what}.", "Ask them.")

    def _config(self) -> Config:
        """For new VMs. A bad edit stops whoever can mend it, and nobody else."""
        return self._daemon.config.current() if self._public else self._daemon.config.checked()

    def _visible(self) -> list[UserKernels]:
        return [self._kernels] if self._public else list(self._daemon.users.values())

    # The daemon.

    async def _call_status(self, call: calls.Status) -> calls.DaemonStatus:
        offered = self._public and permissions.offered_profiles(self._config(), self._caller)
        pools = {
            name: calls.Pool(
                pool.size,
                [each.vm.process.pid for each in pool.ready],
                pool.template.vmm.fingerprint.get("VMM", ""),
            )
            for name, pool in self._daemon.pools.by_profile.items()
            if offered is False or name in offered
        }
        kernels = sum(len(each.by_id) for each in self._visible())
        return calls.DaemonStatus(os.getpid(), revision(), kernels, pools, os.getgroups())

    async def _call_drain(self, call: calls.Drain) -> None:
        self._only_for_the_admin("drain or stop it")
        await self._daemon.drain()
        await asyncio.gather(*(each.cluster.hand_back() for each in self._visible()))

    async def _call_shutdown(self, call: calls.Shutdown) -> None:
        self._only_for_the_admin("drain or stop it")
        await self._api.shut_down()

    async def _call_prepare(self, call: calls.Prepare) -> None:
        pools, config = self._daemon.pools, self._config()
        if call.recheck_host:
            self._only_for_the_admin("choose the VMM")
            pools.templates.forget_choice()
        profile = permissions.profile_for(config, self._caller, call.profile)
        await (await pools.get(config, profile, self._progress)).fill()

    async def _call_kernelspecs(self, call: calls.Kernelspecs) -> dict[str, dict[str, Any]]:
        config, library, specs = self._config(), Library(self._daemon.paths.images), {}
        for name, profile in permissions.offered_profiles(config, self._caller).items():
            if name in config.made_in_code:
                continue
            image, pool = library.find(profile.image), self._daemon.pools.by_profile.get(name)
            language = image.manifest.kernel.language if image else "python"
            emulated = (pool.template.vmm.name if pool else config.vmm) == "qemu"
            specs[name] = kernelspecs.kernelspec(profile, language, emulated=emulated)
        return specs

    async def _call_watch(self, call: calls.Watch) -> None:
        async def watch() -> None:
            self._kernels.watchers.append(self._say)
            await self._until_hung_up_or(self._api.idle_exit.finished)
            self._kernels.watchers.remove(self._say)

        self._afterwards = watch

    async def _call_porter(self, call: calls.Porter) -> None:
        workspaces = self._kernels.workspaces
        if call.version != VERSION or not isinstance(workspaces, RemoteWorkspaces):
            raise BadInput(
                "This daemon does not understand that file server.",
                "Install the same release of space-kernels as the daemon has.",
            )

        async def pass_on() -> None:
            if not self._stream.closed():
                with contextlib.closing(self.detach()) as stream:
                    workspaces.add(call.name, stream.socket.dup())

        self._afterwards = pass_on

    # Kernels, and their clients.

    async def _call_list(self, call: calls.List) -> list[calls.Description]:
        found = []
        for user in self._visible():
            self._warnings += filter(None, (user.unread, *user.set_aside.values()))
            for kernel in user.by_id.values():
                found.append(_described(kernel))
                if sandbox := kernel.machine.sandbox:
                    found[-1].memory = sandbox.vm.process.resident_bytes()
                found[-1].user = user.user if self._daemon.paths.system else UNSET
        return found

    async def _call_describe(self, call: calls.Describe) -> calls.Description:
        return _described(self._find(call))

    async def _call_start(self, call: calls.Start) -> calls.Launched:
        kernels = self._kernels = self._daemon.kernels_for(self._caller)
        if call.kernel in kernels.by_id:
            return await self._attach(call.kernel, call.launch)
        attachment = Attachment(self._caller.pid, self._report)
        with contextlib.ExitStack() as stack:
            if call.settings is not None:
                if self._daemon.paths.system:
                    raise NotPermitted(
                        "A system daemon takes no profile that is made in code.",
                        "Name one of its profiles, and narrow that with allow, deny and workspace.",
                    )
                call.profile = stack.enter_context(self._daemon.config.with_profile(call.settings))
            config = self._config()
            kernel = await kernels.start(self._caller, config, call, attachment, self._progress)
        return self._hold(kernel, attachment)

    async def _call_attach(self, call: calls.Attach) -> calls.Launched:
        self._kernels = self._daemon.kernels_for(self._caller)
        return await self._attach(call.kernel, None)

    async def _attach(self, id: str, launch: calls.Launch | None) -> calls.Launched:
        if not (kernel := self._kernels.by_id.get(id)):
            gone = NotFound(f"Kernel {id!r} is gone.", "Start another.")
            raise self._kernels.set_aside.get(id) or self._kernels.unread or gone
        await kernel.ownership.for_a_client()
        if kernel.attached or kernel.state is State.STARTING:
            raise SpaceKernelsError(f"Kernel {id!r} has a client.", "Start another.")
        self._kernels.open_to(self._caller, kernel)
        before, attachment = kernel.record.client, Attachment(self._caller.pid, self._report)
        kernel.attach(attachment)
        launched = self._hold(kernel, attachment)
        if before != kernel.record.client and not kernel.record.lasting:
            # Or the next daemon would end it with the wrong process. A full disk is no refusal.
            with contextlib.suppress(SpaceKernelsError):
                await kernel.update()
        if launch and kernel.state is State.EXITED:
            await self._kernels.restart(kernel, calls.Restart(id, launch))
            return _launched(kernel)
        return launched

    def _report(self, run: int, code: int | None) -> None:
        if self._answered:
            self._say(run=run, exit=code)

    def _hold(self, kernel: Kernel, attachment: Attachment) -> calls.Launched:
        """The response stays open. It reports each exit, and lets the kernel go when it closes."""

        async def hold() -> None:
            if kernel.exit_code is not None and kernel.attached:
                self._report(kernel.run, kernel.exit_code)
            with self._api.idle_exit.during_call():
                await self._until_hung_up_or(kernel.stopped)
                with contextlib.suppress(SpaceKernelsError):  # it is logged, and tried again
                    await kernel.detach(attachment)

        self._afterwards = hold
        return _launched(kernel)

    async def _call_mark(self, call: calls.Mark) -> None:
        note = (call.labels or {}).get(calls.SERVER)
        given = {"lasting": call.lasting, "labels": call.labels, "last_note": note}
        await self._find(call).update(**{k: v for k, v in given.items() if v is not None})

    async def _call_restart(self, call: calls.Restart) -> calls.Launched:
        await self._kernels.restart(kernel := self._find(call), call)
        return _launched(kernel)

    async def _call_work(self, call: calls.Work) -> calls.Worked:
        kernel = self._find(call)
        if call.watching:
            answer, data = await work.watch(kernel, call.request)
        else:
            answer, data = await work.work(kernel, call.request, self._data, call.step)

        async def send_data() -> None:
            self.write(data)

        self._afterwards = send_data
        return calls.Worked(
            answer, len(data), [] if call.watching else work.notices(kernel, answer)
        )

    async def _call_signal(self, call: calls.Signal) -> None:
        if kernel := self._kernels.by_id.get(call.kernel):
            kernel.signal(call.number, leaving=call.leaving)

    async def _call_release(self, call: calls.Release) -> None:
        if kernel := self._kernels.by_id.get(call.kernel):
            self._warnings += filter(None, [await self._kernels.stop_with_draft(kernel)])

    async def _call_stop(self, call: calls.Stop) -> None:
        self._warnings += filter(None, [await self._kernels.stop_by_id(call.kernel)])

    async def _call_connection(self, call: calls.Connection) -> dict[str, Any]:
        self._kernels.open_to(self._caller, kernel := self._find(call))
        return _connection_info(kernel)

    async def _call_connect(self, call: calls.Connect) -> str:
        info = await self._call_connection(calls.Connection(call.kernel))
        path = Path(info["ip"]).with_name("kernel.json")
        files.write_atomically(path, json.dumps(info).encode())
        os.chown(path, self._caller.uid, -1)
        return str(path)

    async def _call_moved(self, call: calls.Moved) -> None:
        every = (
            kernel.follow_move(call.old, call.new)
            for kernel in self._kernels.by_id.values()
            if (shares := kernel.record.spec.shares)
            and place_of(shares[0].porter) == place_of(call.porter)
        )
        for result in await asyncio.gather(*every, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def _call_share(self, call: calls.Share) -> str:
        return await self._kernels.share(self._find(call), call)

    async def _call_folders(self, call: calls.Folders) -> list[calls.Folder]:
        kernel = self._find(call)
        spec = kernel.record.spec
        found = [calls.Folder(each.root, each.writable, True) for each in spec.shares]
        for path, write in kernel.clients.file_notices.wanted.items():
            if not folders.sees(spec, path, write=write):
                refusal = kernel.obstacle_to_sharing(path, write)
                found.append(calls.Folder(path, write, False, str(refusal) if refusal else None))
        return found

    # Snapshots.

    async def _call_pause(self, call: calls.Pause) -> None:
        await _halt(self._find(call), Event.PAUSE)

    async def _call_suspend(self, call: calls.Suspend) -> None:
        kernel = self._find(call)
        if call.spare_jobs and await kernel.has_background_job():
            raise SpaceKernelsError("A background job is using its CPU.", "Let that end first.")
        await _halt(kernel, Event.SUSPEND)

    async def _call_resume(self, call: calls.Resume) -> None:
        await self._find(call).apply(Event.RESUME)

    async def _call_checkpoint(self, call: calls.Checkpoint) -> calls.Checkpointed:
        name = None if call.name is None else checked_name(call.name)
        kernel = self._find(call)
        if name and self._public:
            await self._kernels.cleanup.done()
            await self._kernels.quotas.require_snapshot_space()
        summary = dataclasses.asdict(await kernel.checkpoint(name))
        return calls.Checkpointed(**summary, frozen_seconds=kernel.machine.frozen_for)

    async def _call_snapshots(self, call: calls.Snapshots) -> list[Summary]:
        await self._kernels.cleanup.done()
        return await self._kernels.snapshots(call.kernel)

    async def _call_rollback(self, call: calls.Rollback) -> str:
        return await self._kernels.roll_back(self._find(call), call)

    async def _call_fork(self, call: calls.Fork) -> list[str]:
        forks = await self._kernels.fork(self._caller, call)
        if self._hung_up.is_set():  # they are lasting, and nobody would learn their ids
            await asyncio.gather(*map(self._kernels.stop, forks))
        return [fork.id for fork in forks]

    async def _call_export_disk(self, call: calls.ExportDisk) -> int:
        disk = Path(tempfile.mkdtemp(dir=self._daemon.paths.vms), "disk")
        try:
            await asyncio.to_thread(self._kernels.storage.export_disk, call.snapshot, disk)
            with disk.open("rb") as file:
                for start, end in files.data_extents(fd := file.fileno()):
                    for offset in range(start, end, _PIECE):
                        size = min(_PIECE, end - offset)
                        data = base64.b64encode(await asyncio.to_thread(os.pread, fd, size, offset))
                        await asyncio.wait([self._say(progress=[offset, data.decode()])])
                        if self._stream.closed():
                            raise SpaceKernelsError("The caller hung up.", "Try again.")
            return disk.stat().st_size
        finally:
            await remove_vm_folder(disk.parent)

    async def _call_rotate_key(self, call: calls.RotateKey) -> None:
        self._only_for_the_admin("change keys")
        self._config()  # the key in the file, not in its last good copy
        await asyncio.to_thread(self._kernels.storage.rotate_key, call.to)

    # The network.

    async def _call_egress_log(self, call: calls.EgressLog) -> list[str]:
        return [str(each) for each in self._find(call).machine.egress.decisions]

    async def _call_egress_decisions(
        self, call: calls.EgressDecisions
    ) -> list[calls.EgressDecision]:
        kernel = self._find(call)
        made = kernel.machine.egress.decisions
        remedies = {rule: self._kernels.remedy(kernel, rule) for rule in {d.remedy for d in made}}
        return [
            calls.EgressDecision(d.time, d.outcome, d.what, d.reason, *remedies[d.remedy])
            for d in made
        ]

    async def _call_egress_rule(self, call: calls.EgressRule) -> None:
        kernel = self._find(call)
        rule = self._kernels.quotas.checked_rule(kernel.record.spec, call.rule, allow=call.allow)
        await kernel.add_rule(rule, allow=call.allow)

    async def _call_forward(self, call: calls.Forward) -> int:
        self._only_for_the_admin("forward a port, since every user of the host could reach it")
        return await self._find(call).forward(call.port, call.host_port)

    async def _call_dial(self, call: calls.Dial) -> None:
        join = await self._find(call).dial(call.port)

        async def pass_on() -> None:
            if self._stream.closed():
                join(None)
            else:
                with contextlib.closing(self.detach()) as stream:
                    join(stream.socket.dup())

        self._afterwards = pass_on

    async def _call_secret_set(self, call: calls.SecretSet) -> None:
        value = bytes.fromhex(call.value)
        await asyncio.to_thread(self._kernels.quotas.set_secret, call.name, value)

    async def _call_secret_list(self, call: calls.SecretList) -> list[str]:
        return await asyncio.to_thread(self._kernels.storage.secrets().names)

    async def _call_secret_uses(self, call: calls.SecretUses) -> list[calls.SecretUse]:
        config = self._daemon.config.current()
        return [
            calls.SecretUse(secret.name, profile, [str(host) for host in secret.hosts])
            for profile in permissions.offered_profiles(config, self._caller)
            for secret in config.secrets.get(profile, ())
            if not (secret.env or secret.file or secret.command)
        ]

    async def _call_secret_remove(self, call: calls.SecretRemove) -> None:
        await asyncio.to_thread(self._kernels.storage.secrets().remove, call.name)


async def _halt(kernel: Kernel, event: Event) -> None:
    if kernel.ownership.elsewhere:
        await kernel.ownership.fetch()
    await kernel.apply(event)


def _connection_info(kernel: Kernel) -> dict[str, Any]:
    signing = {"key": kernel.record.key, "signature_scheme": "hmac-sha256"}
    return kernel.relay.sockets.addresses | signing


def _launched(kernel: Kernel) -> calls.Launched:
    info, undo = _connection_info(kernel), kernel.record.spec.undo
    return calls.Launched(info, kernel.run, kernel.machine.warning, undo)


def _described(kernel: Kernel) -> calls.Description:
    record, sandbox = kernel.record, kernel.machine.sandbox
    host, state = kernel.ownership.elsewhere or (UNSET, kernel.state.public)
    return calls.Description(
        id=kernel.id,
        profile=record.spec.profile.name,
        state=state,
        vmm=record.spec.vmm,
        emulated=record.spec.vmm == "qemu",
        pid=sandbox.vm.process.pid if sandbox else None,
        created=record.created,
        busy=kernel.busy,
        lasting=record.lasting,
        attached=kernel.attached or kernel.state is State.STARTING,
        exited=kernel.exit_code is not None,
        labels=record.labels,
        drained=kernel.drained or UNSET,
        host=host,
        undo=record.spec.undo or UNSET,
        draft=record.spec.has_draft or UNSET,
        rewound_cell=bool(sandbox and sandbox.runs_rewound_cell) or UNSET,
        notebook=naming.notebook_of(record.labels) or UNSET,
    )


def application(api: Api, *, public: bool) -> web.Application:
    route = (r"/v1/(\w{1,40})", Handlers, {"api": api, "public": public})
    return web.Application([route], log_function=lambda handler: None)
