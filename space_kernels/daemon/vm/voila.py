"""The variables in which Voila tells a kernel about the request that it serves."""

from collections.abc import Mapping
from urllib.parse import unquote_plus

_ALWAYS = ("VOILA_PREHEAT", "VOILA_BASE_URL", "VOILA_SERVER_URL", "VOILA_APP_PORT")
_OF_A_REQUEST = (
    "PATH_INFO",
    "QUERY_STRING",
    "SCRIPT_NAME",
    "SERVER_NAME",
    "SERVER_PORT",
    "SERVER_PROTOCOL",
    "SERVER_SOFTWARE",
    "VOILA_REQUEST_URL",
)
# By the value of VOILA_PREHEAT. Where Voila did not set a name, its value would be the host's.
_SET_BY_VOILA = {"True": _ALWAYS, "False": _ALWAYS + _OF_A_REQUEST}


def request_variables(client: Mapping[str, str]) -> dict[str, str]:
    names = _SET_BY_VOILA.get(client.get("VOILA_PREHEAT", ""), ())
    found = {name: client[name] for name in names if name in client}
    if "QUERY_STRING" in found:
        found["QUERY_STRING"] = _without_token(found["QUERY_STRING"])
    if "VOILA_REQUEST_URL" in found:
        address, _, query = found["VOILA_REQUEST_URL"].partition("?")
        found["VOILA_REQUEST_URL"] = f"{address}?{_without_token(query)}".removesuffix("?")
    return found


def _without_token(query: str) -> str:
    """Jupyter's token would let its holder run code on the host. The rest stays as it was spelt."""
    parts = query.split("&")
    return "&".join(part for part in parts if unquote_plus(part.partition("=")[0]) != "token")
