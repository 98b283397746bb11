"""A small internet in namespaces of its own, with no route to the real one.

    with World(folder) as world:
        daemon = world.host.call(subprocess.Popen, command, env=world.environment())

Put `world.network_toml` in the daemon's config. Whatever runs through `world.host`, and whatever
that starts, sees only the servers below. Making namespaces takes root, or `unshare -Ur pytest`.

    allowed.test, twin.test   world.allowed     HTTP 80 and 8080, HTTPS 443 and 8443, echo 7,
    forbidden.test            world.forbidden   and a server that speaks first on 25
    private.test              world.private     the same, at a private address
    loopback.test, own.test   world.loopback, world.own   the same, on the host itself
    untrusted.test            world.untrusted   the same, under an unknown authority
    index.test, files.test, storage.test   world.index   /simple/ and /private/, with `demo`
    proxy.test                world.proxy       an HTTP proxy on 3128, and over TLS on 3443
"""

import asyncio
import contextlib
import ctypes
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

from space_kernels.base import programs
from space_kernels.egress.authority import Authority
from space_kernels.netns import layout
from tests.egress import servers

# A range for documentation, which the config tells the gateway to treat as public.
PUBLIC = "203.0.113.0/24"
HOST_ADDRESS, RESOLVER_ADDRESS = "203.0.113.1", "203.0.113.53"

_CLONE_NEWNS, _CLONE_NEWNET = 0x20000, 0x40000000
_ORIGIN = {
    **dict.fromkeys((80, 443, 8080, 8443), servers.Origin),
    7: servers.Echo,
    25: servers.Greeter,
}


class Place:
    """A thread with its own network and its own resolv.conf. What it starts inherits both."""

    def __init__(self, resolv_conf, nameserver):
        self._thread = ThreadPoolExecutor(1)
        self.id = self.call(self._isolate)
        resolv_conf.write_text(f"nameserver {nameserver}\noptions attempts:1\n")
        self.run("mount", "--make-rprivate", "/")
        self.run("mount", "--bind", resolv_conf, "/etc/resolv.conf")
        self.ip("link set lo up")

    def call(self, function, /, *arguments, **keywords):
        return self._thread.submit(function, *arguments, **keywords).result()

    def run(self, *command, check=True, **keywords):
        done = self.call(subprocess.run, command, capture_output=True, text=True, **keywords)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def ip(self, *lines):
        self.run(programs.require("ip"), "-batch", "-", input="\n".join(lines))

    def close(self):
        self._thread.shutdown()

    @staticmethod
    def _isolate():
        if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNS | _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "Run the network tests as root or under unshare -Ur")
        return threading.get_native_id()


class World(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.sites, self.records = folder, [], {}
        self.authority = Authority(folder / "world")
        self.ca_file = folder / "world.pem"
        self.ca_file.write_text(self.authority.certificate_pem)
        self.network = {"ca_file": str(self.ca_file), "unsafe_public_ranges": [PUBLIC]}
        self.network_toml = (
            f'[network]\nca_file = "{self.ca_file}"\nunsafe_public_ranges = ["{PUBLIC}"]\n'
        )
        self.host, self.internet = self._place("host"), self._place("internet")
        self.host.ip(
            f"link add name uplink index 100 type veth peer name uplink netns {self.internet.id}",
            f"address add {HOST_ADDRESS}/24 dev uplink",
            "address add 10.9.0.1/24 dev uplink",
            "link set uplink up",
        )
        self.internet.ip("link set uplink up")
        self.resolver = self._site(RESOLVER_ADDRESS, "", {53: servers.Resolver})
        self.allowed = self._site("203.0.113.10", "allowed.test twin.test", _ORIGIN)
        self.forbidden = self._site("203.0.113.11", "forbidden.test", _ORIGIN)
        self.private = self._site("10.9.0.5", "private.test", _ORIGIN)
        self.loopback = self._site("127.0.0.1", "loopback.test", _ORIGIN | {3141: servers.Index})
        self.own = self._site(HOST_ADDRESS, "own.test", _ORIGIN)
        self.untrusted = self._site("203.0.113.12", "untrusted.test", _ORIGIN)
        self.untrusted.authority = Authority(folder / "stranger")
        index_names = "index.test files.test storage.test"
        self.index = self._site("203.0.113.20", index_names, {443: servers.Index})
        proxy_ports = dict.fromkeys((3128, 3443), servers.UpstreamProxy)
        self.proxy = self._site("203.0.113.30", "proxy.test", proxy_ports)
        self.proxy.records = self.records | {"behind-proxy.test": self.allowed.address}

    def environment(self):
        """The test run's own, without the settings that point to real proxies and indexes."""
        marks = ("PROXY", "PIP_", "CA_BUNDLE", "SSL_", "GIT_")
        kept = {k: v for k, v in os.environ.items() if not any(m in k.upper() for m in marks)}
        return kept | {"PIP_CONFIG_FILE": os.devnull, "GIT_CONFIG_GLOBAL": os.devnull}

    def clear(self):
        """Forgets what every server has seen."""
        for site in self.sites:
            site.clear()

    def _place(self, name):
        place = Place(self.folder / f"{name}.resolv.conf", RESOLVER_ADDRESS)
        self.callback(place.close)
        return place

    def _site(self, address, names, handlers):
        place = self.host if address in ("127.0.0.1", HOST_ADDRESS) else self.internet
        if place is self.internet:
            place.ip(f"address add {address}/24 dev uplink")
        site = place.call(servers.Site, address, handlers, self.authority)
        site.records = self.records
        self.records.update(dict.fromkeys(names.split(), ip_address(address)))
        self.sites.append(site)
        self.callback(site.close)
        return site


class Loop:
    """An event loop in a place, as the daemon's would be."""

    def __init__(self, place):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        place.call(self._thread.start)

    def wait(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def call(self, function, /, *arguments, **keywords):
        async def call():
            return function(*arguments, **keywords)

        return self.wait(call())

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def plug_in(namespace, folder):
    """A place that stands in for a VM. A veth pair takes the name and address of the tap."""
    guest = Place(folder / "guest.resolv.conf", layout.GATEWAY_ADDRESS)
    lines = [
        f"link delete {layout.TAP}",
        # Linux is up to a second late in starting a pair whose ends have the same index.
        f"link add name {layout.TAP} index 100 type veth peer name eth0 netns {guest.id}",
        f"address add {layout.GATEWAY_ADDRESS}/{layout.PREFIX_LENGTH} dev {layout.TAP}",
        f"link set {layout.TAP} up",
    ]
    command = [*namespace.command_prefix, programs.require("ip"), "-batch", "-"]
    guest.run(*command, input="\n".join(lines), pass_fds=namespace.pass_fds)
    guest.ip(
        f"address add {layout.GUEST_ADDRESS}/{layout.PREFIX_LENGTH} dev eth0",
        "link set eth0 up",
        f"route add default via {layout.GATEWAY_ADDRESS}",
    )
    return guest
