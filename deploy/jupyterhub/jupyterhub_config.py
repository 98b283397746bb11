"""A Hub on one host, whose users' kernels run in the system daemon. See docs/jupyterhub.md."""

import sys
from pathlib import Path

c = get_config()  # noqa: F821

# Put a proxy with TLS in front of this, or set JupyterHub.ssl_cert and ssl_key.
c.JupyterHub.bind_url = "http://127.0.0.1:8000"
c.PAMAuthenticator.allowed_groups = {"jupyter"}

# Each server runs as its Unix user, which is how the daemon knows who calls.
c.JupyterHub.spawner_class = "localprocess"
c.Spawner.cmd = [str(Path(sys.executable).with_name("jupyterhub-singleuser"))]
c.Spawner.args = [
    "--SpaceKernels.compulsory=True",
    # Without the package, a server must fail, and not offer host kernels instead.
    "--ServerApp.jpserver_extensions=space_kernels.server=True",
    "--ServerApp.reraise_server_extension_failures=True",
    # It runs language servers on the host.
    "--ServerApp.jpserver_extensions=jupyter_lsp=False",
]
c.Spawner.disable_user_config = True
c.Spawner.environment = {
    "SPACE_KERNELS_SOCKET": "/run/space-kernels/daemon.sock",
    # A user's own files must not become code in their server.
    "PYTHONNOUSERSITE": "1",
    "PYTHONSAFEPATH": "1",
}

# A culled server's kernels are suspended, and are there again at the next login.
c.JupyterHub.services = [
    {
        "name": "idle-culler",
        "command": [sys.executable, "-m", "jupyterhub_idle_culler", "--timeout=3600"],
    }
]
c.JupyterHub.load_roles = [
    {
        "name": "idle-culler",
        "scopes": ["list:users", "read:users:activity", "read:servers", "delete:servers"],
        "services": ["idle-culler"],
    }
]
