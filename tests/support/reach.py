"""Other users cannot enter a home folder, where the checkout or its Python may be."""

import shlex
import sys
from pathlib import Path

from tests.support.cache import REPOSITORY

_NEEDED = (REPOSITORY, Path(sys.prefix), Path(sys.base_prefix).resolve())
_CLOSED = sorted({up for path in _NEEDED for up in path.parents if not up.stat().st_mode & 1})


def _covering(closed):
    yield 'cover=$(mktemp -d); mount -t tmpfs -o mode=755 cover "$cover"'
    for path in (path for path in _NEEDED if closed in path.parents):
        source, target = (shlex.quote(str(each)) for each in (path, path.relative_to(closed)))
        yield f'mount --mkdir --rbind {source} "$cover"/{target}'
    yield f'mount --move "$cover" {shlex.quote(str(closed))}; rmdir "$cover"'


# For a mount namespace of its own: covers each closed folder with one that holds nothing else.
OPEN_THE_WAY = "".join(f"{line}\n" for closed in _CLOSED for line in _covering(closed))


def in_user_namespace(*options):
    """A command's prefix. In such a namespace even root cannot enter another user's folder."""
    script = f'{OPEN_THE_WAY}exec "$@"'
    is_barred = any(closed.stat().st_uid for closed in _CLOSED)
    opening = ["unshare", "--mount", "sh", "-ec", script, "sh"] if is_barred else []
    return [*opening, "unshare", *options]
