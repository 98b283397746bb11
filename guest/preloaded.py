"""Checks each module that a template imported ahead of time, when it is first asked for.

A local kernel would load it only then: from the files, the path and the variables of that moment.
Where those have changed, a module in pure Python is loaded anew. Compiled code cannot be loaded
twice, so that import fails. Whatever else would differ is said on stderr.

Like the launcher, this file runs alone, on the image's Python.
"""

from __future__ import annotations

import builtins
import contextlib
import importlib
import inspect
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from typing import Any, NamedTuple

_STANDARD = getattr(sys, "stdlib_module_names", ())
_THREADS = ("OMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "BLIS_")
# The variables that compiled code reads as it loads, where Python cannot see it.
_READ_NATIVELY = {
    **dict.fromkeys(("scipy", "sklearn", "torch", "xgboost", "lightgbm", "faiss"), _THREADS),
    "numpy": (*_THREADS, "NPY_"),
    "pyarrow": ("OMP_", "ARROW_"),
    "polars": ("POLARS_MAX_THREADS", "RAYON_"),
    "tensorflow": (*_THREADS, "TF_"),
}
_FOLLOWED = ("TZ", "MPLBACKEND", "MATPLOTLIBRC")
_RESTART = "Restart the kernel: installed packages stay, and nothing is preloaded then."


def _top(name: str) -> str:
    return name.partition(".")[0]


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_mtime_ns, found.st_size


def _origin(name: str) -> str | None:
    """The file that an import would load now."""
    spec = PathFinder.find_spec(name)
    return spec.origin if spec else None


def _is_file_of(name: str, spec: object) -> bool:
    return isinstance(spec, ModuleSpec) and spec.has_location and spec.name == name


def _ahead(name: str) -> str:
    return f"{name} was imported before this kernel started (see `preload` in its profile)"


class Package(NamedTuple):
    """A top-level module, as it was loaded."""

    origin: str | None
    stamps: dict[str, tuple[int, int] | None]  # of its file, or of several under a namespace
    is_compiled: bool

    @classmethod
    def of(cls, name: str, files: dict[str, str]) -> Package:
        """`files` has that of each of its modules."""
        roots = (file for module, file in files.items() if module.rpartition(".")[0] not in files)
        is_compiled = any(file.endswith(tuple(EXTENSION_SUFFIXES)) for file in files.values())
        return cls(_origin(name), {file: _stamp(file) for file in roots}, is_compiled)

    def change(self, origin: str | None) -> str | None:
        if origin and origin != self.origin:
            return f"shadowed by {origin}"
        stamps = {file: _stamp(file) for file in self.stamps}
        if stamps == self.stamps:
            return None
        return "replaced" if any(stamps.values()) else "uninstalled"


class Preloaded:
    def __init__(self, mark: str) -> None:
        """The file `mark` is made when a restart has to preload nothing."""
        self._mark = mark
        self._before = {_top(name) for name in sys.modules}
        self._is_recording = False
        self._imports: dict[str, set[str]] = defaultdict(set)  # by the package that made them
        self._reads: dict[str, set[str]] = defaultdict(set)  # variables, likewise
        self._absent: set[str] = set()  # what a package tried to import, and did without
        self._unused: dict[str, Package] = {}
        self._dropped: dict[str, str] = {}  # and the change that caused it
        self._refused: set[str] = set()
        self._environ: dict[str, str] = {}
        builtins.__import__ = self._watching(builtins.__import__)
        importlib.import_module = self._watching(importlib.import_module)

    def _watching(self, real: Callable[..., Any]) -> Callable[..., Any]:
        def watched(name: str, *rest: Any, **named: Any) -> Any:
            try:
                is_relative = rest[3] if len(rest) > 3 else named.get("level")
                if not is_relative and isinstance(name, str):
                    if (top := name.partition(".")[0]) in self._unused:
                        self._first_import(top)
                    elif self._is_recording:
                        self._imports[_top(sys._getframe(1).f_globals.get("__name__", ""))].add(top)
                return real(name, *rest, **named)
            except BaseException as error:  # leave this frame out of the traceback
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise

        # By this name, a module's warnings pass over the frame and point at its importer.
        watched.__code__ = watched.__code__.replace(co_filename="<frozen importlib._bootstrap>")
        return watched

    def load(self, modules: Iterable[str]) -> None:
        """Imports them, and notes what each package asks for meanwhile."""
        environ: Any = type(os.environ)
        real = environ.__getitem__

        def read(variables: Any, name: str) -> Any:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("os", "collections.abc"):
                frame = frame.f_back
            self._reads[_top(frame.f_globals.get("__name__", ""))].add(name)
            return real(variables, name)

        environ.__getitem__, self._is_recording = read, True
        try:
            for name in modules:
                before = set(sys.modules)
                importlib.import_module(name)
                # Compiled code imports unseen.
                self._imports[_top(name)].update(map(_top, sys.modules.keys() - before))
        finally:
            environ.__getitem__, self._is_recording = real, False

    def watch(self) -> None:
        """All that was imported since this was made counts as preloaded."""
        files: dict[str, dict[str, str]] = defaultdict(dict)
        for name, module in list(sys.modules.items()):
            # Not by `getattr`, which would wake a module that loads lazily.
            spec: Any = inspect.getattr_static(module, "__spec__", None)
            if _top(name) not in self._before and _is_file_of(name, spec):
                files[_top(name)][name] = spec.origin
        self._environ = dict(os.environ)
        asked = {name for names in self._imports.values() for name in names}
        self._absent = {n for n in asked if n and n not in sys.modules and not _origin(n)}
        self._unused = {name: Package.of(name, each) for name, each in files.items()}

    @contextlib.contextmanager
    def kernel_starting(self) -> Iterator[None]:
        """What ipykernel imports and sets as it starts is there in a local kernel too."""
        before = set(map(_top, sys.modules))
        yield
        self._before |= set(map(_top, list(sys.modules))) - before
        self._environ = dict(os.environ)

    def _say(self, text: str) -> None:
        """Each of these texts offers a restart as the way out."""
        with contextlib.suppress(OSError):
            os.mknod(self._mark)
        print(text, file=sys.stderr)

    def _needed_by(self, name: str) -> list[str]:
        """It, and the packages that its import would be the first to load."""
        found = [name]
        for each in found:
            found += sorted(
                other
                for other in self._imports.get(each, ())
                if other in self._unused and other not in found and other not in _STANDARD
            )
        return found

    def _first_import(self, name: str) -> None:
        __tracebackhide__ = True
        packages = {n: p for n in self._needed_by(name) if (p := self._unused.get(n))}
        origins = {each: _origin(each) for each in packages}
        changes = {n: c for n, p in packages.items() if (c := p.change(origins[n]))}
        if name in changes and _can_be_loaded(packages[name], name, origins[name]):
            self._drop(name, changes[name])
            return
        for each, change in changes.items():
            if packages[each].is_compiled:
                text = f"{_ahead(each)}, and has since been {change}. {_RESTART}"
                if name not in self._refused:  # in case its importer carries on without it
                    self._refused.add(name)
                    self._say(text)
                gone = each == name and change == "uninstalled"
                raise (ModuleNotFoundError if gone else ImportError)(text, name=each)
        used = [each for each in packages if each not in changes]
        for each in used:
            self._unused.pop(each, None)
        self._say_what_differs(name, used, changes)
        if "matplotlib" in used:
            _configure_matplotlib(self._environ.get("MPLBACKEND"))

    def _drop(self, name: str, change: str) -> None:
        self._unused.pop(name, None)
        self._dropped[name] = change
        for each in [each for each in list(sys.modules) if _top(each) == name]:
            sys.modules.pop(each, None)

    def _say_what_differs(self, name: str, used: list[str], changes: dict[str, str]) -> None:
        asked = {other for each in used for other in self._imports.get(each, ())}
        missed = {n: c for n, c in {**self._dropped, **changes}.items() if n in asked}
        missed.update((n, "installed") for n in sorted(asked & self._absent) if _origin(n))
        if missed:
            since = ", and ".join(f"{each} has been {change}" for each, change in missed.items())
            self._say(f"{_ahead(name)}, so it does not know that {since}. {_RESTART}")
        read = {variable for each in used for variable in self._reads.get(each, ())}
        prefixes = tuple(prefix for each in used for prefix in _READ_NATIVELY.get(each, ()))
        if not (read or prefixes):
            return
        changed = {variable for variable, _ in os.environ.items() ^ self._environ.items()}
        late = {v for v in changed if v in read or v.startswith(prefixes)}.difference(_FOLLOWED)
        if late:
            self._say(
                f"{_ahead(name)}, so it has not seen {', '.join(sorted(late))}. Set that in the "
                "profile's `env`, or restart the kernel: nothing is preloaded then."
            )


def _can_be_loaded(old: Package, name: str, origin: str | None) -> bool:
    """A lone file, such as a user's numpy.py, brings no second copy of the compiled code."""
    is_lone = origin is not None and origin != old.origin and origin.endswith(f"/{name}.py")
    return is_lone or not old.is_compiled


def _configure_matplotlib(backend_before: str | None) -> None:
    """As its import would have: from a matplotlibrc in the folder, and then from MPLBACKEND."""
    matplotlib = sys.modules["matplotlib"]
    if os.path.isfile("matplotlibrc") or "MATPLOTLIBRC" in os.environ:
        given = matplotlib.rc_params_from_file(
            matplotlib.matplotlib_fname(), use_default_template=False
        )
        names = [name for name in given if name != "backend" or not os.environ.get("MPLBACKEND")]
        for settings in (matplotlib.rcParams, matplotlib.rcParamsOrig):
            settings.update({name: given[name] for name in names})
    if (backend := os.environ.get("MPLBACKEND")) and backend != backend_before:
        matplotlib.rcParams["backend"] = backend
