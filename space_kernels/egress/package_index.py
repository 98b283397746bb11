"""Read-only access to the package index that the host's pip uses.

A kernel may fetch a project's page, and then the very files that the page lists, wherever they
are. Links are taken only from replies to requests in which the guest chose nothing but the
project's name, so it cannot make the index vouch for a host of its own.
"""

import base64
import contextlib
import functools
import importlib.util
import json
import os
import re
import runpy
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from space_kernels.base.text import last_lines, printable
from space_kernels.egress.addresses import Address, Host, Kind, authority, classify, parse_host
from space_kernels.egress.policy import Destination
from space_kernels.egress.settings import read_proxy
from space_kernels.errors import SpaceKernelsError

_PROJECT = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*/?")
_FILE = re.compile(r"\.(whl|zip|tgz|tar|tar\.(gz|bz2|xz))$")
_JSON_LINK = re.compile(rb'"url"\s*:\s*("(?:[^"\\]|\\.){1,4096}")')
_LONGEST_LINK = 32 * 1024
_LINKS_KEPT, _HOSTS_KEPT = 200_000, 256
_JSON_PAGE = "application/vnd.pypi.simple.v1+json"
_HTML_PAGES = ("application/vnd.pypi.simple.v1+html", "text/html")


class Url(NamedTuple):
    tls: bool
    host: Host
    port: int
    target: str

    def __str__(self) -> str:
        where = authority(self.host, self.port).removesuffix(":443" if self.tls else ":80")
        return f"{'https' if self.tls else 'http'}://{where}{self.target}"

    @property
    def key(self) -> int:
        """Clients quote a link's path in their own ways."""
        path, _, query = self.target.partition("?")
        return hash((self.tls, self.host, self.port, unquote(path), unquote(query)))


def parse_url(text: str) -> Url | None:
    with contextlib.suppress(ValueError):
        parts = urlsplit(text)
        host, tls = parse_host(parts.hostname or ""), parts.scheme == "https"
        if host is not None and parts.scheme in ("http", "https"):
            target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
            return Url(tls, host, parts.port or (443 if tls else 80), target)
    return None


def default_index() -> str:
    """The index of a pip with no settings, which only its help tells. Blocks."""
    command = [sys.executable, "-P", "-m", "pip", "--isolated", "index", "--help"]
    env = {**os.environ, "PIP_CONFIG_FILE": os.devnull, "COLUMNS": "1000"}
    done = subprocess.run(command, env=env, capture_output=True, check=False)
    shown = printable(done.stdout.decode(errors="replace"))
    if found := re.search(r"--index-url .*\(default:? (https?://[^\s)]+)\)", shown):
        return found[1]
    raise SpaceKernelsError(
        "The host's pip does not say which index it uses.",
        "Name one with: pip config set global.index-url URL",
        last_lines(done.stderr, 5),
    )


@functools.cache
def default_host() -> str | None:
    """That of `default_index`, soon enough for a refusal. It only chooses the advice."""
    with contextlib.suppress(Exception):  # the file is private to pip
        package = importlib.util.find_spec("pip")
        assert package and package.origin
        file = Path(package.origin).parent / "_internal/models/index.py"
        return str(runpy.run_path(str(file))["PyPI"].netloc)
    return None


@dataclass(frozen=True)
class _Root:
    """`url` is as the guest knows it; `real_host` is what the host dials."""

    url: Url
    real_host: Host
    login: bytes | None
    has_projects: bool


class PackageIndex:
    """Keep one for a profile, so that what it has learnt outlasts a suspend or a fork."""

    def __init__(self, options: Mapping[str, str]) -> None:
        """`options` are those of the host's pip. `variables` is for the guest's."""
        self._roots: list[_Root] = []
        self._links: dict[int, bool] = {}
        self._file_hosts: dict[tuple[Host, int], None] = {}
        self._inside: set[Address] = set()
        proxy, cert = options.get("proxy"), options.get("cert")
        self.proxy = read_proxy(proxy, "pip's proxy setting") if proxy else None
        self.ca_file = Path(cert).expanduser() if cert else None
        indexes = [
            *self._add(options.get("index-url") or default_index(), "index-url"),
            *self._add(options.get("extra-index-url", ""), "extra-index-url"),
        ]
        links = self._add(options.get("find-links", ""), "find-links")
        plain = [authority(r.url.host, r.url.port) for r in self._roots if not r.url.tls]
        variables = {
            "PIP_INDEX_URL": " ".join(indexes[:1]),
            "PIP_EXTRA_INDEX_URL": " ".join(indexes[1:]),
            "PIP_FIND_LINKS": " ".join(links),
            "PIP_NO_INDEX": "" if indexes else "1",
            "PIP_TRUSTED_HOST": " ".join(each.removesuffix(":80") for each in plain),
            "PIP_TIMEOUT": options.get("timeout", ""),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }
        self.variables = {name: value for name, value in variables.items() if value}

    @property
    def pip_conf(self) -> str:
        """`variables` as a file, for a kernel that is running already."""
        lines = (f"{n[4:].lower().replace('_', '-')} = {v}\n" for n, v in self.variables.items())
        return "[global]\n" + "".join(lines)

    def knows(self, name: str) -> bool:
        hosts = [*(root.url.host for root in self._roots), *(h for h, _ in self._file_hosts)]
        return name in hosts

    def serves(self, to: Destination) -> bool:
        return bool(self._roots_at(to.host, to.port)) or (to.host, to.port) in self._file_hosts

    def real_host(self, to: Destination) -> Host:
        return next((root.real_host for root in self._roots_at(to.host, to.port)), to.host)

    def may_be_at(self, to: Destination, address: Address, kind: Kind) -> bool:
        """The host's owner chose the index, wherever it is. Files may be no further inside."""
        if kind in (Kind.METADATA, Kind.UNUSABLE) or not self.serves(to):
            return False
        if self._roots_at(to.host, to.port):
            return True
        return kind is Kind.PUBLIC or (kind is Kind.PRIVATE and bool(self._inside))

    def found_at(self, to: Destination, kinds: Mapping[Address, Kind]) -> None:
        if self._roots_at(to.host, to.port):
            self._inside.update(at for at, kind in kinds.items() if kind is not Kind.PUBLIC)

    def offers(self, url: Url) -> bool:
        file = url._replace(target=url.target.removesuffix(".metadata"))
        return self.is_page(url) or url.key in self._links or file.key in self._links

    def is_page(self, url: Url) -> bool:
        for root in self._roots:
            if root.url[:3] == url[:3] and url.target.startswith(root.url.target):
                rest = url.target.removeprefix(root.url.target)
                if _PROJECT.fullmatch(rest) if root.has_projects else not rest:
                    return True
        return self._links.get(url.key, False)

    def authorization(self, url: Url) -> bytes | None:
        roots = [root for root in self._roots if root.url[:3] == url[:3] and root.login]
        roots.sort(key=lambda root: not url.target.startswith(root.url.target))
        return b"Basic " + base64.b64encode(roots[0].login or b"") if roots else None

    def passwords(self, to: Destination) -> list[bytes]:
        """A lone user name is a token."""
        logins = (root.login for root in self._roots_at(to.host, to.port) if root.login)
        return [login.partition(b":")[2] or login[:-1] for login in logins]

    def note_redirect(self, url: Url, location: str) -> None:
        if target := _follow(str(url), location):
            self._remember(target, is_page=self.is_page(url))

    def reader(self, url: Url, content_type: str) -> Callable[[bytes], None] | None:
        """Takes the body of a successful reply piece by piece, if that is a page of links."""
        base = str(url)

        def found(link: str) -> None:
            file = _follow(base, link)
            if file and _FILE.search(file.target.partition("?")[0]):
                self._remember(file, is_page=False)

        media_type = content_type.partition(";")[0].strip().lower()
        if self.is_page(url) and media_type in (_JSON_PAGE, *_HTML_PAGES):
            return (_JsonLinks(found) if media_type == _JSON_PAGE else _HtmlLinks(found)).take
        return None

    def _remember(self, url: Url, *, is_page: bool) -> None:
        self._links.pop(url.key, None)
        self._links[url.key] = is_page
        self._file_hosts[url.host, url.port] = None
        if len(self._links) > _LINKS_KEPT:
            self._links = dict(list(self._links.items())[_LINKS_KEPT // 2 :])
        if len(self._file_hosts) > _HOSTS_KEPT:
            del self._file_hosts[next(iter(self._file_hosts))]

    def _roots_at(self, host: Host, port: int) -> list[_Root]:
        return [root for root in self._roots if (root.url.host, root.url.port) == (host, port)]

    def _add(self, value: str, option: str) -> list[str]:
        """Returns the guest's URLs. Folders of the host are left out, as it cannot see them."""
        added = []
        for text in value.split():
            if not text.lower().startswith(("http://", "https://")):
                continue
            if (url := parse_url(text)) is None:
                raise SpaceKernelsError(
                    f"The host's pip has a malformed URL in {option}.", "See: pip config debug"
                )
            parts, real_host = urlsplit(text), url.host
            login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}".encode()
            has_projects = option != "find-links"
            if has_projects:
                url = url._replace(target=parts.path.rstrip("/") + "/")
            if _is_loopback(real_host):
                # In the guest, loopback is the guest.
                url = url._replace(host="index.space-kernels.internal")
            self._roots.append(
                _Root(url, real_host, None if login == b":" else login, has_projects)
            )
            added.append(str(url))
        return added


def _is_loopback(host: Host) -> bool:
    return host == "localhost" if isinstance(host, str) else classify(host) is Kind.LOOPBACK


def _follow(base: str, link: str) -> Url | None:
    try:
        return parse_url(link if link.startswith("https://") else urljoin(base, link))
    except ValueError:
        return None


class _HtmlLinks(HTMLParser):
    def __init__(self, found: Callable[[str], None]) -> None:
        super().__init__()
        self._found = found

    def take(self, data: bytes) -> None:
        if len(self.rawdata) > _LONGEST_LINK:
            self.reset()
        self.feed(data.decode(errors="replace"))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self._found(link)


class _JsonLinks:
    """Quotes inside a JSON string are escaped, so the pattern matches only a real key."""

    def __init__(self, found: Callable[[str], None]) -> None:
        self._found, self._rest = found, b""

    def take(self, data: bytes) -> None:
        data, end = self._rest + data, 0
        for match in _JSON_LINK.finditer(data):
            end = match.end()
            with contextlib.suppress(ValueError):
                self._found(json.loads(match[1]))
        self._rest = data[end:][-_LONGEST_LINK:]
