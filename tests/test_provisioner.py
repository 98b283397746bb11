"""The provisioner, when its daemon goes away."""

import asyncio
import contextlib

from space_kernels import provisioner
from tests.support.notebook import Notebook
from tests.support.system import running_system


def test_a_kernel_that_was_given_up_for_lost_is_released_at_the_next_daemon(monkeypatch):
    monkeypatch.setattr(provisioner, "_OUTAGE_SECONDS", -1)
    with running_system("process") as system:
        with contextlib.closing(Notebook("small")) as notebook:
            system.daemon.kill()
            system.daemon.wait()
            assert asyncio.run(notebook.manager.provisioner.poll()) == 1
            system.start_daemon()
            assert system.state(notebook) == "running"

        assert system.client.call("list") == []
