import base64
import sys

import pytest

from space_kernels.egress.package_index import PackageIndex, default_host, default_index, parse_url
from tests.egress.servers import INDEX_LOGIN, WHEEL

PRIVATE = {"index-url": f"https://{INDEX_LOGIN}@index.test/private"}


@pytest.mark.parametrize("options", [PRIVATE, {"index-url": "http://127.0.0.1:3141/simple"}])
def test_pip_installs_from_the_host_s_index_and_its_file_hosts(start, tmp_path, options):
    index = PackageIndex(options)
    kernel = start(index=index)
    pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--retries=0", "--target"]

    kernel.run(*pip, tmp_path / "site", "demo", env=index.variables)

    assert (tmp_path / "site/demo.py").exists()
    assert kernel.notices == []


def test_the_index_s_password_reaches_the_index_alone(start, world):
    index = PackageIndex(PRIVATE)
    kernel = start(index=index)

    page = kernel.fetch("index.test", "/private/demo/")
    kernel.fetch("files.test", f"/files/{WHEEL}")

    assert page.status == 200
    assert base64.b64encode(INDEX_LOGIN.encode()) not in page.body
    assert index.variables["PIP_INDEX_URL"] == "https://index.test/private/"
    assert ["Authorization" in each.headers for each in world.index.requests] == [True, False]


def test_only_pages_and_listed_files_can_be_read_and_nothing_written(start, world):
    kernel = start(index=PackageIndex(PRIVATE))
    assert not kernel.reaches("files.test", path=f"/files/{WHEEL}")
    assert kernel.reaches("index.test", path="/private/demo/")
    world.clear()

    assert kernel.fetch("index.test", "/private/demo/", method="POST").status == 403
    assert kernel.fetch("index.test", "/private/demo/", body=b"data").status == 403
    assert kernel.fetch("index.test", "/account/").status == 403
    assert kernel.fetch("files.test", "/files/other-1.0.tar.gz").status == 403
    assert kernel.fetch("files.test", f"/files/{WHEEL}?data").status == 403
    assert world.index.connections == []
    assert kernel.fetch("files.test", f"/files/{WHEEL}", method="HEAD").status == 302


@pytest.mark.parametrize("allow", [[], ["index.test"]])
def test_a_guest_cannot_make_the_index_vouch_for_its_own_host(start, world, allow):
    kernel = start(*allow, index=PackageIndex({"index-url": "https://index.test/simple"}))

    kernel.fetch("index.test", "/simple/demo/?host=forbidden.test")
    kernel.fetch("index.test", "/simple/demo/", headers={"X-Outside-Host": "forbidden.test"})

    assert not kernel.reaches("forbidden.test", path=f"/files/{WHEEL}")
    assert world.forbidden.connections == []


def test_a_denial_beats_the_index(start):
    kernel = start(deny=["files.test"], index=PackageIndex(PRIVATE))

    assert kernel.reaches("index.test", path="/private/demo/")
    assert not kernel.reaches("files.test", path=f"/files/{WHEEL}")
    assert kernel.notices == [("files.test (denied by files.test)", None)]


@pytest.mark.parametrize(
    ("kind", "page"),
    [
        ("text/html", b'<a data-requires-python=">=3" href="../../f/a%2B1.whl#sha256=0">a</a>'),
        ("application/vnd.pypi.simple.v1+json", rb'{"files": [{"url": "..\/..\/f/a+1.whl"}]}'),
    ],
)
def test_links_are_found_in_a_page_that_arrives_byte_by_byte(kind, page):
    index = PackageIndex({"index-url": "https://index.test/simple"})
    take = index.reader(parse_url("https://index.test/simple/a/"), kind)

    for byte in page:
        take(bytes([byte]))

    assert index.offers(parse_url("https://index.test/f/a%2B1.whl"))
    assert index.offers(parse_url("https://index.test/f/a%2B1.whl.metadata"))


def test_the_guest_gets_pip_s_default_index_and_none_of_the_host_s_folders():
    variables = PackageIndex({"extra-index-url": "file:///wheels", "proxy": "p.test:1"}).variables

    assert variables.keys() == {"PIP_INDEX_URL", "PIP_DISABLE_PIP_VERSION_CHECK"}
    assert variables["PIP_INDEX_URL"] == default_index() + "/"


def test_pip_s_default_index_is_found_whatever_the_terminal_and_pip_s_variables(monkeypatch):
    plain = default_index()
    for name, value in {
        "COLUMNS": "20",
        "FORCE_COLOR": "1",
        "PIP_INDEX_URL": "http://a.test",
    }.items():
        monkeypatch.setenv(name, value)

    assert default_index() == plain
    assert parse_url(plain).tls
    assert parse_url(plain).host == default_host()
