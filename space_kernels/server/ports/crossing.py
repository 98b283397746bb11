"""What may pass between a browser and a guest's server. It has no I/O.

Headers pass by name, never by default: a proxy in front can add the user's token under any name,
and browsers and proxies obey many in a response, for the whole of the server's origin.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

Headers = list[tuple[str, str]]

SANDBOX = (
    "allow-scripts allow-forms allow-downloads allow-modals allow-pointer-lock"
    " allow-popups allow-popups-to-escape-sandbox"
)
_TO_GUEST = re.compile(
    "accept(-encoding|-language)?|cache-control|content-(encoding|length|type)|last-event-id|range"
    "|if-(match|none-match|modified-since|unmodified-since|range)|user-agent|x-requested-with"
    "|sec-websocket-(key|version|protocol|extensions)"
)
_TO_BROWSER = re.compile(
    "accept-ranges|content-(disposition|encoding|language|length|range|type)|etag|last-modified"
    "|retry-after|sec-websocket-(accept|protocol|extensions)"
)
# On a host of its own these can only be the page's, as the browser has nothing else for that host.
_PAGES_OWN = ("cookie", "x-xsrftoken", "x-xsrf-token", "x-csrftoken", "x-csrf-token")
_COOKIE_KEEPS = ("path", "expires", "max-age", "httponly")
_GUESTS_NAMES = ("localhost", "127.0.0.1", "0.0.0.0", "::1")
_ADAPTER = b"<script>%s</script>" % Path(__file__).with_name("adapter.js").read_bytes()
_DOCTYPE = re.compile(rb"(\xef\xbb\xbf)?\s*(<!doctype[^>]{0,200}>)?", re.IGNORECASE)
_FROM_ROOT = re.compile(rb"""(\s(?:src|href|action)=["'])(?=/(?!/))""")


@dataclass(frozen=True)
class Site:
    """Where the browser finds a guest's server. With a `prefix`, it is on Jupyter's own host."""

    scheme: str
    host: str
    prefix: str
    port: int  # the guest's


def is_websocket(headers: Iterable[tuple[str, str]]) -> bool:
    return ("upgrade", "websocket") in ((name.lower(), value.lower()) for name, value in headers)


def to_guest(site: Site, headers: Iterable[tuple[str, str]]) -> Headers:
    given = [(name.lower(), value) for name, value in headers]
    named, own = dict(given), () if site.prefix else _PAGES_OWN
    sent = {name: value for name, value in given if _TO_GUEST.fullmatch(name) or name in own}
    sent |= {"host": site.host, "x-forwarded-proto": site.scheme, "connection": "close"}
    if "origin" in named:  # the key has shown whose page it is
        sent["origin"] = f"{site.scheme}://{site.host}"
    if is_websocket(given):
        sent |= {"connection": "Upgrade", "upgrade": "websocket"}
    if "transfer-encoding" in named:
        sent["transfer-encoding"] = "chunked"
    if "text/html" in named.get("accept", ""):
        sent["accept-encoding"] = "identity"  # so that it can be adapted
    return list(sent.items())


def confinement(site: Site) -> Headers:
    """For every response. It holds even where the page is opened outside its frame."""
    always = [
        ("referrer-policy", "no-referrer"),
        ("cache-control", "private, no-cache"),  # so that nothing outlives its key
        ("x-accel-buffering", "no"),
    ]
    if not site.prefix:
        return [*always, ("content-security-policy", f"sandbox {SANDBOX} allow-same-origin")]
    return [
        *always,
        ("content-security-policy", f"sandbox {SANDBOX}"),
        # The page has no origin, so even its own files are another's.
        ("access-control-allow-origin", "null"),
        ("access-control-allow-credentials", "true"),
        ("access-control-expose-headers", "content-disposition, content-range, etag"),
    ]


def to_browser(site: Site, headers: Iterable[tuple[str, str]]) -> Headers:
    given = [(name.lower(), value) for name, value in headers]
    sent = {name: value for name, value in given if _TO_BROWSER.fullmatch(name)}
    named = dict(given)
    if "transfer-encoding" in named or is_adapted(sent.items()):
        sent.pop("content-length", None)
    if "location" in named:
        sent["location"] = _location(site, named["location"])
    cookies = [(n, _cookie(value)) for n, value in given if n == "set-cookie" and not site.prefix]
    return [*sent.items(), *cookies]


def _location(site: Site, location: str) -> str:
    try:
        url = urlsplit(location)
        is_guests = url.hostname in _GUESTS_NAMES and url.port == site.port
    except ValueError:
        return f"{site.prefix}/"
    if is_guests or url.netloc == site.host or (not url.netloc and location.startswith("/")):
        path = f"{site.prefix}/{url.path.lstrip('/')}"
        return url._replace(scheme="", netloc="", path=path).geturl()
    return location


def _cookie(line: str) -> str:
    """For its host alone, and in the only form that a browser takes from a frame."""
    pair, *attributes = (part.strip() for part in line.split(";"))
    kept = [each for each in attributes if each.partition("=")[0].lower() in _COOKIE_KEEPS]
    return "; ".join([pair, *kept, "SameSite=None", "Secure", "Partitioned"])


def is_adapted(headers: Iterable[tuple[str, str]]) -> bool:
    named = dict(headers)
    return (
        named.get("content-type", "").startswith("text/html")
        and named.get("content-encoding", "identity") == "identity"
        and not named.get("content-disposition", "").startswith("attachment")
        and "content-range" not in named
    )


def adapted(site: Site, html: bytes) -> bytes:
    """Lets a page that expects the root, or storage, do without. No safety rests on it."""
    prefix = site.prefix.encode()
    html = _FROM_ROOT.sub(lambda found: found[1] + prefix, html)
    start = found.end() if (found := _DOCTYPE.match(html)) else 0
    return html[:start] + _ADAPTER + html[start:]
