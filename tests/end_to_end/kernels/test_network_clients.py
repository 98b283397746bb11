"""Everyday network clients in a real guest, and what its notebook says when one cannot get out."""

import contextlib
import shlex
import subprocess
from unittest import mock

import pytest

from space_kernels.base import programs
from space_kernels.images import unpacked
from space_kernels.protocol import calls
from space_kernels.server import models
from tests.support import libraries
from tests.support.cache import CACHE
from tests.support.host import SMALL
from tests.support.notebook import Notebook

pytestmark = [pytest.mark.vm, pytest.mark.slow("firecracker")]

PROFILE = f"""
[profiles.clients]
{SMALL}
pool = 0
checkpoint_every = "off"
allow = ["allowed.test", "allowed.test:81,50051", "absent.test", "untrusted.test"]
"""
GUEST = f"""{libraries.ON_PATH}
import ipaddress, shutil, socket, ssl, subprocess, urllib.request

URL = "https://allowed.test/"

def shell(command):
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    return done.stdout if done.returncode == 0 else "failed: " + done.stderr[-2000:]
"""


@pytest.fixture(scope="module")
def notebook(host, tmp_path_factory):
    setting = host.world.network_toml + 'public_stand_ins = "30.0.0.0/16"\n'
    with contextlib.ExitStack() as stack:
        with mock.patch.object(host.world, "network_toml", setting):
            stack.enter_context(host.also(PROFILE + libraries.mounts()))
        notebook = Notebook("clients", cwd=str(tmp_path_factory.mktemp("clients")))
        stack.callback(notebook.close)
        notebook.run(GUEST)
        yield notebook


def follow(host, notice):
    command = shlex.split(notice.partition("run on the host: space-kernels")[2].splitlines()[0])
    assert host.cli(*command).returncode == 0
    return command[-1]


def test_certifi_and_what_builds_on_it_trust_the_proxy(notebook):
    notebook.run("import certifi, httplib2, requests")
    clients = [
        f"urllib.request.urlopen(URL, context=ssl.create_default_context({each})).status"
        for each in ("cafile=certifi.where()", "cadata=certifi.contents()")
    ]
    clients.append("httplib2.Http().request(URL)[0].status")
    clients.append("requests.get(URL, verify=certifi.where()).status_code")

    assert notebook.value(", ".join(clients)) == (200,) * 4


def test_so_does_a_certifi_that_comes_later_in_a_venv_even_with_no_variables(notebook):
    fetch = (
        "import certifi, socket, ssl; name = 'allowed.test'; "
        "context = ssl.create_default_context(cafile=certifi.where()); "
        "peer = context.wrap_socket(socket.create_connection((name, 443)), server_hostname=name); "
        r"peer.send(b'GET / HTTP/1.1\r\nHost: allowed.test\r\n\r\n'); print(peer.recv(12))"
    )
    script = (
        "python -m venv --without-pip /tmp/venv && "
        f"cp -r {libraries.SITE}/certifi /tmp/venv/lib/python3*/site-packages/ && "
        f"env -i /tmp/venv/bin/python -c {shlex.quote(fetch)}"
    )

    assert notebook.value(f"shell({script!r})") == "b'HTTP/1.1 200'\n"


OTHER_RUNTIMES = """
import os, re

def status(**authorities):
    return urllib.request.urlopen(URL, context=ssl.create_default_context(**authorities)).status

store = open(os.environ["JAVA_TOOL_OPTIONS"].partition("trustStore=")[2], "rb").read()
entries = re.finditer(rb"\\x00\\x05X[.]509(....)", store, re.DOTALL)
for_java = b"".join(store[each.end() :][: int.from_bytes(each[1], "big")] for each in entries)
"""


def test_what_conda_node_r_and_java_read_holds_the_proxys_authority(notebook):
    variables = ("CONDA_SSL_VERIFY", "MAMBA_SSL_VERIFY", "NODE_EXTRA_CA_CERTS", "CURL_CA_BUNDLE")
    lists = [*(f"cafile=os.environ[{each!r}]" for each in variables), "cadata=for_java"]

    statuses = notebook.value(", ".join(f"status({each})" for each in lists), OTHER_RUNTIMES)

    assert statuses == (200,) * 5


def test_a_public_hosts_address_is_global_under_the_setting(notebook):
    assert notebook.value("ipaddress.ip_address(socket.gethostbyname('allowed.test')).is_global")


def test_notices_tell_failures_apart_and_a_block_is_lifted_in_one_step(host, notebook):
    def told(url):
        return notebook.run(f"shell('curl -sf {url}')").stderr

    notices = {
        "is down": told("http://allowed.test:81/"),
        "was not found": told("http://absent.test/"),
        "certificate is not trusted": told("https://untrusted.test/"),
        "Blocked": told("http://twin.test:8080/"),
    }

    for words in notices:
        assert [kind for kind, notice in notices.items() if words in notice] == [words], notices
    follow(host, notices["Blocked"])
    assert notebook.value("shell('curl -sf http://twin.test:8080/')") == "ok"


GRPC_SERVER = f"""{libraries.ON_PATH}
import concurrent.futures, grpc
server = grpc.server(concurrent.futures.ThreadPoolExecutor())
methods = dict(Shout=grpc.unary_unary_rpc_method_handler(lambda text, _: text.upper()))
server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Demo", methods)])
pair = [open(name, "rb").read() for name in ("key.pem", "certificate.pem")]
server.add_secure_port(sys.argv[1], grpc.ssl_server_credentials([pair]))
server.start()
print("ready", flush=True)
sys.stdin.read()
"""
GRPC_CLIENT = """
import grpc

def shout():
    roots = open("/etc/ssl/certs/ca-certificates.crt", "rb").read() + {certificate!r}
    with grpc.secure_channel("allowed.test:50051", grpc.ssl_channel_credentials(roots)) as channel:
        return channel.unary_unary("/Demo/Shout")(b"hello", timeout=120)
"""


def test_grpc_is_pointed_to_pass_through_which_then_works(host, notebook, tmp_path):
    make = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out certificate.pem -subj /CN=demo"
    names = ("-addext", "subjectAltName=DNS:allowed.test")
    host.world.internet.run("openssl", *make.split(), *names, cwd=tmp_path)
    notebook.run(GRPC_CLIENT.format(certificate=(tmp_path / "certificate.pem").read_bytes()))
    command = [*unpacked._python(libraries.FOLDER), "-c", GRPC_SERVER]
    command.append(f"{host.world.allowed.address}:50051")
    options = {"cwd": tmp_path, "env": {}, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}

    with host.world.internet.call(subprocess.Popen, command, **options) as server:
        assert server.stdout.readline() == b"ready\n"
        # A kernel gets five notices in ten seconds, and the other tests share this one.
        host.do("suspend", notebook)
        refused = notebook.attempt("shout()")
        assert refused.error and "gRPC" in refused.stderr
        listed = models.blocked(host.client.ask(calls.EgressDecisions(notebook.id)))[0]

        assert follow(host, refused.stderr) == listed["rule"] == "allowed.test:50051 pass-through"
        assert notebook.value("shout()") == b"HELLO"


PIN = (
    "openssl s_client -connect allowed.test:8443 </dev/null | openssl x509 -pubkey -noout"
    " | openssl pkey -pubin -outform der | openssl dgst -sha256 -binary | base64"
)


def test_a_pinned_key_is_pointed_to_pass_through_which_then_works(host, notebook):
    pin = host.world.host.run("sh", "-c", PIN).stdout.strip()
    fetch = f"shell('curl -sfk --pinnedpubkey sha256//{pin} https://allowed.test:8443/')"
    host.do("egress_rule", notebook, rule="allowed.test:8443", allow=True)

    assert follow(host, notebook.run(fetch).stderr) == "allowed.test:8443 pass-through"
    assert notebook.value(fetch) == "ok"


RUNTIMES = CACHE / "runtimes"
JAVA = """
public class Fetch {
    public static void main(String[] url) throws Exception {
        var source = java.net.URI.create(url[0]).toURL();
        try {
            source.openStream().close();
        } catch (java.io.IOException slow) {
            // Under emulation, loading the classes can take longer than a handshake may.
        }
        System.out.write(source.openStream().readAllBytes());
        System.out.flush();
    }
}
"""
PROGRAMS = {
    "node": """node -e 'fetch(process.argv[1]).then(r => r.text()).then(console.log)' $URL""",
    "java": "java -XX:TieredStopAtLevel=1 -cp . Fetch $URL",
    "R": """Rscript --default-packages=NULL -e 'cat(readLines(commandArgs(TRUE)))' $URL""",
    "conda": "conda search --override-channels -c ${URL}channel demo >&2 && echo ok",
    "micromamba": "micromamba search --override-channels -c ${URL}channel demo >&2 && echo ok",
    "conda's python": """python -c 'import certifi, os, urllib3
pool = urllib3.PoolManager(ca_certs=certifi.where())
print(pool.request("GET", os.environ["URL"]).data.decode())'
""",
}


@pytest.mark.slow
@pytest.mark.native
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("program", PROGRAMS)
def test_runtimes_that_the_image_does_not_have_trust_the_proxy(host, start, tmp_path, program):
    if not (RUNTIMES / "bin/java").exists():
        create = ["create", "--yes", "--override-channels", "-c", "conda-forge", "-p", RUNTIMES]
        packages = ["conda", "micromamba", "nodejs", "openjdk", "r-base"]
        subprocess.run([programs.require("micromamba"), *create, *packages], check=True)
    if program == "java":
        (tmp_path / "Fetch.java").write_text(JAVA)
        subprocess.run([RUNTIMES / "bin/javac", "Fetch.java"], cwd=tmp_path, check=True)
    setting = f"export PATH={RUNTIMES}/bin:$PATH URL=https://allowed.test/; "

    with host.also(PROFILE.replace("clients", "runtimes") + f'mounts = ["{RUNTIMES}"]\n'):
        notebook = start("runtimes")
        notebook.run(GUEST)
        said = notebook.value(f"shell({setting + PROGRAMS[program]!r})")
        log = host.cli("egress", "log", notebook.id).stdout

    assert said.strip() == "ok", said + log
    assert "hung up" not in log  # a spare connection must not be taken for a pin
