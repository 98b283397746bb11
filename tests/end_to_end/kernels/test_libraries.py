"""Real libraries write in the workspace, and the host or a second kernel opens what they wrote."""

import contextlib
import sqlite3
import subprocess

import pytest

from tests.end_to_end.kernels.test_folders import GIT
from tests.support import libraries
from tests.support.host import SMALL
from tests.support.pair import two_kernels

pytestmark = [pytest.mark.vm, pytest.mark.slow("firecracker")]

# As much of a model hub as one download needs, on the guest's own loopback.
HUB = """
import http.server, threading

class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(200)
        for header in {"X-Repo-Commit": "c" * 40, "ETag": "e" * 40, "Content-Length": 9}.items():
            self.send_header(*header)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b'{"n": 12}')

hub = http.server.HTTPServer(("127.0.0.1", 0), Hub)
threading.Thread(target=hub.serve_forever, daemon=True).start()
os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HUB_DISABLE_TELEMETRY="1")
"""
DOWNLOAD = "huggingface_hub.hf_hub_download('some/model', 'config.json', cache_dir='models')"


@pytest.fixture(scope="module")
def pair(host, tmp_path_factory):
    root = tmp_path_factory.mktemp("libraries")
    profile = f"[profiles.libraries]\n{SMALL}pool = 0\n{libraries.mounts()}"
    with host.also(profile), two_kernels("libraries", root, libraries.ON_PATH) as kernels:
        yield kernels


def shell(notebook, script):
    return notebook.run(f"subprocess.run(['sh', '-ec', {script!r}], check=True);")


@pytest.mark.lanes("qemu")  # it needs AVX2, which the KVM test host's guests lack
def test_a_lance_dataset_takes_commits_from_both_sides(a, here):
    write = "lance.write_dataset(pyarrow.table({'n': %s}), 'data.lance', mode='%s')"
    read = "lance.dataset('data.lance').to_table()['n'].to_pylist()"

    result = a.run(f"import lance, pyarrow; {write % ([1, 2, 3], 'create')}.delete('n = 2')")

    assert result.stderr == ""
    on_host = f"import lance, pyarrow; print({read}); {write % ([4], 'append')}"
    assert libraries.on_host(on_host, here) == "[1, 3]\n"
    assert a.value(read) == [1, 3, 4]


@pytest.mark.slow
def test_zarr_stores_of_both_formats_open_on_both_sides(a, here):
    write = """
import zarr
for version in 2, 3:
    group = zarr.open_group(f"{name}{version}.zarr", mode="w", zarr_format=version)
    group.attrs["unit"] = "m"
    group.create_array("x", shape=(4,), chunks=(2,), dtype="i4")[:] = [1, 2, 3, 4]
zarr.consolidate_metadata(f"{name}2.zarr")
"""
    read = """
groups = zarr.open_consolidated(f"{name}2.zarr"), zarr.open_group(f"{name}3.zarr")
print([(group.attrs["unit"], group["x"][:].tolist()) for group in groups])
"""
    expected = f"{[('m', [1, 2, 3, 4])] * 2}\n"

    assert a.run(f"name = 'guest'{write}").stderr == ""

    assert libraries.on_host(f"name = 'host'{write}name = 'guest'{read}", here) == expected
    assert a.run(f"name = 'host'{read}").stdout == expected


@pytest.mark.slow
def test_a_hugging_face_cache_serves_the_next_kernel_offline(a, b, here):
    result = a.run(f"{HUB}\nimport huggingface_hub; {DOWNLOAD}")

    assert "config.json is a link" in result.stderr  # which the host's programs do not see
    offline = "os.environ['HF_HUB_OFFLINE'] = '1'; import huggingface_hub"
    assert b.value(f"open({DOWNLOAD}).read()", offline) == '{"n": 12}'
    assert b.value("[r.nb_files for r in huggingface_hub.scan_cache_dir('models').repos]") == [1]

    # What goes to a folder of the user's choice is a plain file for the host too.
    a.run(DOWNLOAD.replace("cache_dir='models'", "local_dir='plain'"))
    assert (here / "plain/config.json").read_text() == '{"n": 12}'


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_a_sqlite_database_goes_from_kernel_to_host_to_kernel(a, b, here, journal):
    connect = "import sqlite3; db = sqlite3.connect('db')"
    script = f"pragma journal_mode={journal}; create table t (n); insert into t values (1); vacuum"

    assert a.run(f"{connect}; db.executescript({script!r}); db.close()").stderr == ""
    with contextlib.closing(sqlite3.connect(here / "db")) as hosts:
        hosts.executescript("insert into t select n + 1 from t")

    assert b.value("db.execute('select * from t').fetchall()", connect) == [(1,), (2,)]
    b.run("db.close()")


def test_a_clone_of_the_hosts_repository_lasts_and_pushes_back(a, b, here):
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", here / "origin"], check=True)
    work = "cd clone; echo 1 > a; ln -s a link; echo '*.o' > .gitignore; git add -A"

    shell(a, f"git clone -q origin clone; {work}; {GIT} commit -qm one")
    shell(b, 'cd clone; test -z "$(git status -s)"; git gc -q; git push -q origin HEAD:main')

    subprocess.run("git -C origin fsck && git clone origin hosts", shell=True, cwd=here, check=True)
    assert [(here / "hosts" / name).read_text() for name in ("link", ".gitignore")] == [
        "1\n",
        "*.o\n",
    ]
