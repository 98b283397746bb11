"""Every clone of a template is its own."""

import os
import time

import pytest

FINGERPRINT = """[
    random.random(), os.urandom(8), str(uuid.uuid4()), ssl.RAND_bytes(8),
    tempfile.mktemp(), bytes(multiprocessing.current_process().authkey),
]"""
IMPORTS = "import multiprocessing, os, random, ssl, tempfile, uuid"


def test_clones_share_no_randomness_and_no_session(start):
    first, second = start(), start()

    ours, theirs = first.value(FINGERPRINT, IMPORTS), second.value(FINGERPRINT, IMPORTS)

    assert [a for a, b in zip(ours, theirs, strict=True) if a == b] == []
    headers = [each.run("pass").reply["header"] for each in (first, second)]
    assert headers[0]["session"] != headers[1]["session"]
    assert headers[0]["msg_id"].split("_")[0] != headers[1]["msg_id"].split("_")[0]


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_preloaded_modules_are_imported_and_reseeded(start):
    first, second = start(), start()

    assert (
        first.value("[m in sys.modules for m in ('numpy', 'pandas', 'matplotlib')]", "import sys")
        == [True] * 3
    )
    assert first.value("np.random.rand()", "import numpy as np") != second.value(
        "np.random.rand()", "import numpy as np"
    )


@pytest.mark.slow("firecracker")
def test_warming_up_matplotlib_leaves_its_backend_and_figures_to_the_user(notebook):
    chosen = "(plt._backend_mod, plt.isinteractive(), plt.get_fignums())"

    assert notebook.value(chosen, "import matplotlib.pyplot as plt") == (None, False, [])


def test_the_first_cell_is_number_one_in_an_empty_namespace(host, start):
    host.client.call("prepare", profile="python")  # a pooled clone has rehearsed a cell
    notebook = start()

    result = notebook.run("print([name for name in globals() if name[0] != '_'], len(In), Out)")

    assert result.reply["content"]["execution_count"] == 1
    assert result.stdout == "['In', 'Out', 'get_ipython', 'exit', 'quit', 'open'] 2 {}\n"
    assert notebook.value("hasattr(sys, 'last_value')", "import sys") is False
    assert notebook.run("%history -g 1 + [1]").stdout.count("\n") == 0


@pytest.mark.vm
def test_each_clone_has_its_own_disk(start):
    first = start()
    first.run("open('/var/mine', 'w').write('x'); import os; os.sync()")

    assert start().value("os.path.exists('/var/mine')", "import os") is False


@pytest.mark.vm
@pytest.mark.parametrize("profile", ["python", "small"], ids=["pool hit", "pool miss"])
def test_the_clock_is_within_a_second_of_the_hosts(host, start, profile):
    host.client.call("prepare", profile=profile)
    notebook = start(profile)
    notebook.run("import time; print(1)")

    before = time.time()
    guest = notebook.value("time.time()")

    assert before - 1 < guest < time.time() + 1


def test_only_env_and_pass_env_enter_the_guest(start):
    client = {"WANTED": "yes", "TZ": "XXX-9", "API_TOKEN": "hush", "JPY_SESSION_NAME": "a.ipynb"}
    notebook = start("small", env=os.environ | client)

    guest = notebook.value("dict(os.environ)", "import os, time")

    assert (guest["WANTED"], guest["MODE"]) == ("yes", "dev")
    assert not {"API_TOKEN", "SPACE_KERNELS_HOME", "SPACE_LAUNCHER_FD"} & guest.keys()
    assert notebook.value("(time.timezone, __session__)") == (-9 * 3600, "a.ipynb")


@pytest.mark.vm
def test_the_signing_key_never_enters_the_guest(notebook):
    seen = notebook.run("%connect_info\nprint(get_ipython().kernel.session.key)").stdout

    assert "shell_port" in seen
    assert notebook.manager.session.key.decode() not in seen


@pytest.mark.vm
def test_the_guest_has_the_profiles_shape_and_the_lanes_vmm(host, start):
    notebook = start("small")

    cpus, memory, disk = notebook.value(
        "(os.cpu_count(), psutil.virtual_memory().total >> 20, shutil.disk_usage('/').total >> 20)",
        "import os, psutil, shutil",
    )

    assert (cpus, 300 < memory <= 384, 110 < disk <= 128) == (1, True, True)
    assert host.describe(notebook.id)["vmm"] == host.lane
    banner = notebook.finish(notebook.client.kernel_info()).reply["content"]["banner"]
    assert ("not a security boundary" in banner) == (host.lane == "qemu")


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_the_default_image_has_its_tools_and_fresh_bytecode(notebook):
    script = "git --version && curl --version && test -s /etc/ssl/certs/ca-certificates.crt"
    assert notebook.value(f"os.system({script!r} + ' >/dev/null')", "import os") == 0

    notebook.run("import ipywidgets, pip")
    cached = "[m.__cached__ for m in (ipywidgets, pip, sys.modules['pandas'])]"
    newest = notebook.value(f"max(map(os.path.getmtime, {cached}))", "import sys")
    assert newest <= notebook.value("os.path.getmtime(sys.prefix + '/pyvenv.cfg')")
