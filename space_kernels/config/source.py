"""The config that a daemon runs on: the file as it is now, or else as it last was when valid."""

import contextlib
import functools
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

from space_kernels.base import files
from space_kernels.base.paths import Paths
from space_kernels.config.settings import (
    Config,
    load_config,
    parse_config,
    parse_profile,
    read_config,
)
from space_kernels.errors import BadInput, SpaceKernelsError

log = logging.getLogger(__name__)


class ConfigSource:
    def __init__(self, paths: Paths) -> None:
        # The copy is for the next daemon, which needs the same store and key.
        self._file, self._copy = paths.config_file, paths.state / "last-good-config.toml"
        self._good: bytes | None = None
        self._logged = ""
        self._made_in_code: dict[str, Config] = {}
        self._uses: Counter[str] = Counter()

    def hold(self, name: str, settings: str) -> None:
        """A profile made in code is part of the config until each holder has released it."""
        if name not in self._made_in_code:
            self._made_in_code[name] = parse_profile(name, settings, self._file.parent)
        self._uses[name] += 1

    def release(self, name: str) -> None:
        self._uses -= Counter([name])
        if name not in self._uses:
            self._made_in_code.pop(name, None)

    @contextlib.contextmanager
    def with_profile(self, table: dict[str, Any]) -> Iterator[str]:
        """Gives its name."""
        settings = json.dumps(table, sort_keys=True)
        name = f"code-{hashlib.sha256(settings.encode()).hexdigest()[:12]}"
        try:
            self.hold(name, settings)
        except SpaceKernelsError as error:
            words = (
                each.replace(f"profiles.{name}", "Profile") for each in (error.cause, error.fix)
            )
            raise BadInput(*words) from None
        try:
            yield name
        finally:
            self.release(name)

    def _whole(self, config: Config) -> Config:
        return functools.reduce(Config.with_profiles_of, [*self._made_in_code.values()], config)

    def checked(self) -> Config:
        """Raises if the file has a bad edit."""
        try:
            config = load_config(self._file, data := read_config(self._file))
        except SpaceKernelsError as error:
            if str(error) != self._logged:
                self._logged = str(error)
                log.error("The config cannot be used, so the last good one stays. %s", error)
            raise
        self._logged = ""
        if data != self._good:
            self._good = data
            with contextlib.suppress(OSError):  # a full disk must not stop the edit that frees it
                if not self._copy.exists() or self._copy.read_bytes() != data:
                    files.write_atomically(self._copy, data, durable=True)
        return self._whole(config)

    def current(self) -> Config:
        """Raises only if there has never been a good one."""
        try:
            return self.checked()
        except SpaceKernelsError:
            with contextlib.suppress(OSError, SpaceKernelsError):
                good = self._copy.read_bytes() if self._good is None else self._good
                return self._whole(parse_config(good, self._file.parent))
            raise

    def problem(self) -> SpaceKernelsError | None:
        try:
            self.checked()
        except SpaceKernelsError as error:
            return error
        return None
