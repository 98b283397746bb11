"""The routes under /space-kernels/api/."""

import os
from pathlib import Path

import msgspec

from space_kernels.protocol import calls
from space_kernels.provisioner import share_request
from space_kernels.server import commands, history_routes, models
from space_kernels.server.route import Route, guarded, needs

_STATE_CHANGES = {"pause": calls.Pause, "suspend": calls.Suspend, "resume": calls.Resume}


class KernelList(Route):
    @guarded
    async def get(self) -> None:
        described = await self._client.async_ask(calls.List()) if self._kernels.held() else []
        self.answer([models.kernel(each) for each in described if self._kernels.holds(each.id)])


class OneKernel(Route):
    @guarded
    async def get(self, kernel_id: str) -> None:
        self.answer(await self.describe(kernel_id))


class StateChange(Route):
    @guarded
    async def post(self, kernel_id: str, action: str) -> None:
        await self.ask(_STATE_CHANGES[action](kernel_id))
        self.answer(await self.describe(kernel_id))


class Snapshots(Route):
    @guarded
    async def get(self, kernel_id: str) -> None:
        self.require_held(kernel_id)
        found = await self._client.async_ask(calls.Snapshots(kernel_id))
        self.answer([models.snapshot(each) for each in sorted(found, key=lambda s: s.created)])

    @guarded
    async def post(self, kernel_id: str) -> None:
        name = self.body(models.Checkpoint).name
        self.answer(models.snapshot(await self.ask(calls.Checkpoint(kernel_id, name))), 201)


class Fork(Route):
    @guarded
    @needs("read", "contents")
    @needs("write", "contents")
    @needs("write", "sessions")
    async def post(self, kernel_id: str) -> None:
        request = self.body(models.Fork)
        self.require_held(kernel_id)
        call = calls.Fork(kernel_id, request.snapshot, interrupt=request.interrupt)
        fork, path = await self._forks.fork(call, request.path)
        self.answer({"kernel": await self.describe(fork), "path": path}, 201)


class Egress(Route):
    @guarded
    async def get(self, kernel_id: str) -> None:
        self.answer({"blocked": models.blocked(await self.ask(calls.EgressDecisions(kernel_id)))})

    @guarded
    async def post(self, kernel_id: str) -> None:
        change = self.body(models.RuleChange)
        rule = change.allow or change.deny or ""
        await self.ask(calls.EgressRule(kernel_id, rule, allow=change.allow is not None))
        self.done()


class Folders(Route):
    @guarded
    async def get(self, kernel_id: str) -> None:
        self.answer(msgspec.to_builtins(await self.ask(calls.Folders(kernel_id))))

    @guarded
    @needs("read", "contents")
    @needs("write", "contents")
    async def post(self, kernel_id: str) -> None:
        wanted, root = self.body(models.Share), self._kernels.root_dir
        call = share_request(self._client, kernel_id, wanted.folder, write=wanted.write, cwd=root)
        self.answer({"path": await self.ask(call)})


class Ports(Route):
    @guarded
    @needs("execute", "kernels")
    async def post(self, kernel_id: str) -> None:
        port = self.body(models.Port).port
        state = (await self.ask(calls.Describe(kernel_id))).state
        if state != "running":  # or a forgotten tab would keep the server from being culled
            self._track_activity = False
        elif self.get_argument("no_track_activity", None) is None:
            self._kernels.note_use(kernel_id)
        key, base = self._grants.renew(kernel_id, port).key, f"{self.base_url}space-kernels"
        on_hub = "JUPYTERHUB_SERVICE_PREFIX" in os.environ  # whose proxy sends only our prefix here
        self.answer(
            {
                "page": f"{base}/ports/{kernel_id}/{port}",
                "path": f"{base}/pages/{key}/",
                "host": None if on_hub else f"{key}.localhost",
                "state": state,
            }
        )


class SecretList(Route):
    @guarded
    async def get(self) -> None:
        ask = self._client.async_ask
        self.answer(models.secrets(await ask(calls.SecretList()), await ask(calls.SecretUses())))


class OneSecret(Route):
    """No route gives a value back, and the daemon has no call that would."""

    @guarded
    async def put(self, name: str) -> None:
        value = self.body(models.SecretValue).value
        await self._client.async_ask(calls.SecretSet(name, value.encode().hex()))
        self.done()

    @guarded
    async def delete(self, name: str) -> None:
        await self._client.async_ask(calls.SecretRemove(name))
        self.done()


class Description(Route):
    @guarded
    async def get(self) -> None:
        text = Path(__file__).with_name("openapi.yaml").read_bytes()
        self.finish(text, set_content_type="application/yaml")


_KERNEL = "kernels/([^/]+)"
ROUTES: dict[str, type[Route]] = {
    "kernels": KernelList,
    _KERNEL: OneKernel,
    f"{_KERNEL}/(pause|suspend|resume)": StateChange,
    f"{_KERNEL}/snapshots": Snapshots,
    f"{_KERNEL}/rollback": history_routes.Rollback,
    f"{_KERNEL}/(undo|redo)": history_routes.Undo,
    f"{_KERNEL}/timeline": history_routes.Timeline,
    f"{_KERNEL}/changes": history_routes.Changes,
    f"{_KERNEL}/apply": history_routes.Apply,
    f"{_KERNEL}/runs": history_routes.Runs,
    f"{_KERNEL}/runs/([^/]+)": history_routes.Output,
    f"{_KERNEL}/saved": history_routes.Saved,
    f"{_KERNEL}/fork": Fork,
    f"{_KERNEL}/egress": Egress,
    f"{_KERNEL}/folders": Folders,
    f"{_KERNEL}/ports": Ports,
    f"{_KERNEL}/exec": commands.Exec,
    "snapshots": history_routes.EndedSnapshots,
    "snapshots/([^/]+)": history_routes.OneSnapshot,
    "snapshots/([^/]+)/open": history_routes.Opening,
    "secrets": SecretList,
    "secrets/([^/]+)": OneSecret,
    r"openapi\.yaml": Description,
}
