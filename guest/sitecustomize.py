"""Makes certifi, wherever and whenever it was installed, give the guest's list of authorities.

Each Python 3 in the guest runs this as it starts, whatever its age, so it imports little.
"""

import os
import sys

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"


class Certifi:
    """Finds and loads `certifi.core`, which Python asks for only if there is a certifi."""

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name != "certifi.core":
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec:
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: object) -> None:
        vars(module).update(where=where, old_where=where, contents=contents)


def where() -> str:
    return BUNDLE


def contents() -> str:
    with open(BUNDLE, encoding="ascii", errors="ignore") as file:
        return file.read()


def run_the_one_that_this_hides() -> None:
    """This archive leaves the path for good, so programs see the one that they would have."""
    ours, entries = os.path.realpath(os.path.dirname(__file__)), sys.path[:]
    this = sys.modules.pop("sitecustomize")
    hiding = [each for each in entries if each.endswith(".zip") and os.path.realpath(each) == ours]
    sys.path[:] = [each for each in entries if each not in hiding]
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this)


sys.meta_path.insert(0, Certifi())
run_the_one_that_this_hides()
