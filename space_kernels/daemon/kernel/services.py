"""What a kernel uses of its user's and its daemon's."""

from dataclasses import dataclass

from space_kernels.daemon.network import Networks
from space_kernels.daemon.storage.cleanup import Cleanup
from space_kernels.daemon.storage.user_storage import UserStorage
from space_kernels.daemon.vm.pager import PageServers
from space_kernels.daemon.workspace.local import Workspaces


@dataclass(frozen=True)
class Services:
    storage: UserStorage
    cleanup: Cleanup
    networks: Networks
    workspaces: Workspaces
    page_servers: PageServers
