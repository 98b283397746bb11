"""The routes under /space-kernels/api/."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from space_kernels.client.daemon import Client
from space_kernels.errors import BadInput, NotFound, NotPermitted, SpaceKernelsError
from space_kernels.protocol import calls
from space_kernels.provisioner import share_request
from space_kernels.server import models
from space_kernels.server.forks import Conflict, Forks
from space_kernels.server.kernels import Kernels
from space_kernels.server.ports.grants import Grants

_STATUSES = {BadInput: 400, NotPermitted: 403, NotFound: 404, Conflict: 409}
_STATE_CHANGES = {"pause": calls.Pause, "suspend": calls.Suspend, "resume": calls.Resume}
Body = TypeVar("Body", bound=models.Request)
Method = TypeVar("Method")


def _needs(action: str, resource: str) -> Callable[[Method], Method]:
    return authorized(action, resource)


def _guarded(method: Method) -> Method:
    """Needs a login, and the authorizer's leave to read or write kernels."""
    return cast(Method, web.authenticated(authorized(cast(Any, method))))


class Route(APIHandler):
    auth_resource = "kernels"  # so that an authorizer's policy for kernels covers these too

    def initialize(self, client: Client, kernels: Kernels, forks: Forks, grants: Grants) -> None:
        self._client, self._kernels, self._forks, self._grants = client, kernels, forks, grants
        # A page that polls must not keep the server from being culled.
        self._track_activity = self.request.method != "GET"

    def log_exception(self, typ: Any, value: BaseException | None, tb: Any) -> None:
        if not isinstance(value, SpaceKernelsError):
            super().log_exception(typ, value, tb)

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        error = kwargs.get("exc_info", (None, None))[1]
        if not isinstance(error, SpaceKernelsError):
            super().write_error(status_code, **kwargs)
            return
        status = next((code for kind, code in _STATUSES.items() if isinstance(error, kind)), 500)
        self.log.warning("%r", str(error))
        self.answer({"message": str(error)}, status)

    def answer(self, model: object, status: int = 200) -> None:
        self.set_status(status)
        self.finish(json.dumps(model))

    def done(self) -> None:
        self.set_status(204)
        self.finish()

    def body(self, kind: type[Body]) -> Body:
        try:
            return msgspec.json.decode(self.request.body or b"{}", type=kind)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise BadInput(
                f"The request's body is wrong: {error}.", "See space-kernels/api/openapi.yaml."
            ) from error

    def require_held(self, kernel_id: str) -> None:
        # The daemon would take a prefix too, and has the kernels of the user's other programs.
        if not self._kernels.holds(kernel_id):
            raise NotFound(
                f"This server has no microVM kernel {kernel_id!r}.",
                "See space-kernels/api/kernels.",
            )

    async def ask(self, call: calls.KernelCall[calls.R]) -> calls.R:
        self.require_held(call.kernel)
        return await self._client.async_ask(call)

    async def describe(self, kernel_id: str) -> dict[str, Any]:
        return models.kernel(await self.ask(calls.Describe(kernel_id)))


class KernelList(Route):
    @_guarded
    async def get(self) -> None:
        described = await self._client.async_ask(calls.List()) if self._kernels.held() else []
        self.answer([models.kernel(each) for each in described if self._kernels.holds(each.id)])


class OneKernel(Route):
    @_guarded
    async def get(self, kernel_id: str) -> None:
        self.answer(await self.describe(kernel_id))


class StateChange(Route):
    @_guarded
    async def post(self, kernel_id: str, action: str) -> None:
        await self.ask(_STATE_CHANGES[action](kernel_id))
        self.answer(await self.describe(kernel_id))


class Snapshots(Route):
    @_guarded
    async def get(self, kernel_id: str) -> None:
        self.require_held(kernel_id)
        found = await self._client.async_ask(calls.Snapshots(kernel_id))
        self.answer([models.snapshot(each) for each in sorted(found, key=lambda s: s.created)])

    @_guarded
    async def post(self, kernel_id: str) -> None:
        name = self.body(models.Checkpoint).name
        self.answer(models.snapshot(await self.ask(calls.Checkpoint(kernel_id, name))), 201)


class Rollback(Route):
    @_guarded
    async def post(self, kernel_id: str) -> None:
        snapshot = self.body(models.Rollback).snapshot
        self.answer({"undo": await self.ask(calls.Rollback(kernel_id, snapshot))})


class Fork(Route):
    @_guarded
    @_needs("read", "contents")
    @_needs("write", "contents")
    @_needs("write", "sessions")
    async def post(self, kernel_id: str) -> None:
        request = self.body(models.Fork)
        self.require_held(kernel_id)
        fork, path = await self._forks.fork(kernel_id, request.snapshot, request.path)
        self.answer({"kernel": await self.describe(fork), "path": path}, 201)


class Egress(Route):
    @_guarded
    async def get(self, kernel_id: str) -> None:
        self.answer({"blocked": models.blocked(await self.ask(calls.EgressDecisions(kernel_id)))})

    @_guarded
    async def post(self, kernel_id: str) -> None:
        change = self.body(models.RuleChange)
        rule = change.allow or change.deny or ""
        await self.ask(calls.EgressRule(kernel_id, rule, allow=change.allow is not None))
        self.done()


class Folders(Route):
    @_guarded
    async def get(self, kernel_id: str) -> None:
        self.answer(msgspec.to_builtins(await self.ask(calls.Folders(kernel_id))))

    @_guarded
    @_needs("read", "contents")
    @_needs("write", "contents")
    async def post(self, kernel_id: str) -> None:
        wanted, root = self.body(models.Share), self._kernels.root_dir
        call = share_request(self._client, kernel_id, wanted.folder, write=wanted.write, cwd=root)
        self.answer({"path": await self.ask(call)})


class Ports(Route):
    @_guarded
    @_needs("execute", "kernels")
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
    @_guarded
    async def get(self) -> None:
        ask = self._client.async_ask
        self.answer(models.secrets(await ask(calls.SecretList()), await ask(calls.SecretUses())))


class OneSecret(Route):
    """No route gives a value back, and the daemon has no call that would."""

    @_guarded
    async def put(self, name: str) -> None:
        value = self.body(models.SecretValue).value
        await self._client.async_ask(calls.SecretSet(name, value.encode().hex()))
        self.done()

    @_guarded
    async def delete(self, name: str) -> None:
        await self._client.async_ask(calls.SecretRemove(name))
        self.done()


class Description(Route):
    @_guarded
    async def get(self) -> None:
        text = Path(__file__).with_name("openapi.yaml").read_bytes()
        self.finish(text, set_content_type="application/yaml")


_KERNEL = "kernels/([^/]+)"
ROUTES: dict[str, type[Route]] = {
    "kernels": KernelList,
    _KERNEL: OneKernel,
    f"{_KERNEL}/(pause|suspend|resume)": StateChange,
    f"{_KERNEL}/snapshots": Snapshots,
    f"{_KERNEL}/rollback": Rollback,
    f"{_KERNEL}/fork": Fork,
    f"{_KERNEL}/egress": Egress,
    f"{_KERNEL}/folders": Folders,
    f"{_KERNEL}/ports": Ports,
    "secrets": SecretList,
    "secrets/([^/]+)": OneSecret,
    r"openapi\.yaml": Description,
}
