"""What all routes share."""

import json
from collections.abc import Callable
from typing import Any, TypeVar, cast

import msgspec
from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from tornado import web

from space_kernels.client.daemon import Client
from space_kernels.errors import BadInput, NotFound, NotPermitted, SpaceKernelsError
from space_kernels.protocol import calls
from space_kernels.server import models
from space_kernels.server.forks import Conflict, Forks
from space_kernels.server.kernels import Kernels
from space_kernels.server.ports.grants import Grants

_STATUSES = {BadInput: 400, NotPermitted: 403, NotFound: 404, Conflict: 409}
Body = TypeVar("Body", bound=models.Request)
Method = TypeVar("Method")


def needs(action: str, resource: str) -> Callable[[Method], Method]:
    return authorized(action, resource)


def guarded(method: Method) -> Method:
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
