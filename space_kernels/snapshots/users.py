"""Users' names as they appear in paths, object names and key settings."""

import hashlib
import re

USERS = "users"

_ADMIN = "_system"  # no name gives this, as an underscore is followed by hex digits
_LONGEST = 100


def encode_user(name: str | None) -> str:
    """No two names give the same text, even where case is ignored. None is the admin."""
    if name is None:
        return _ADMIN
    data = name.encode(errors="surrogatepass")
    safe = re.sub(rb"^-|[^a-z0-9-]", lambda found: b"_%02x" % found[0][0], data).decode()
    return safe if 0 < len(safe) <= _LONGEST else f"__{hashlib.sha256(data).hexdigest()}"
