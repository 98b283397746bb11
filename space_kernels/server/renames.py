"""Makes kernels follow a notebook or a folder that is renamed through the contents API."""

import os
import posixpath
from typing import Any

from jupyter_core.utils import ensure_async
from jupyter_server.services.contents.manager import ContentsManager
from jupyter_server.utils import ApiPath, to_os_path

from space_kernels.base.tasks import Job
from space_kernels.client.daemon import Client
from space_kernels.protocol import calls
from space_kernels.server.kernels import Kernels
from space_kernels.server.sessions import Sessions


def renamed(path: str, old: str, new: str) -> str | None:
    return new + path.removeprefix(old) if f"{path}/".startswith(f"{old}/") else None


class Contents(ContentsManager):
    def set_up_space(self, client: Client, kernels: Kernels, sessions: Sessions) -> None:
        self._space_client, self._space_kernels, self._space_sessions = client, kernels, sessions

    async def update(self, model: dict[str, Any], path: str) -> Any:
        """Here and not on Jupyter's event, so that all is done when the client has its answer."""
        old, new = path.strip("/"), model.get("path", path).strip("/")
        result = await ensure_async(super().update(model, path))
        if old != new and self._space_client.may_have_kernels():
            what = f"Making kernels follow {old!r} to {new!r}"
            await Job(what, lambda: self._follow(old, new), longest_pause=None).now()
        return result

    async def _follow(self, old: str, new: str) -> None:
        kernels, sessions = self._space_kernels, self._space_sessions
        # JupyterLab corrects the sessions of open notebooks only.
        for session in await sessions.list_sessions():
            path = renamed(session["path"], old, new)
            if path and kernels.holds(session["kernel"]["id"]):
                name = posixpath.basename(new) if path == new else session["name"]
                await sessions.update_session(session["id"], path=path, name=name)
        source, target = (to_os_path(ApiPath(each), kernels.root_dir) for each in (old, new))
        if os.path.isdir(target):
            client = self._space_client
            await client.async_ask(calls.Moved(source, target, client.file_server_name))
