"""The config that a daemon runs on: the file as it is now, or else as it last was when valid."""

import contextlib
import logging

from space_kernels.base import files
from space_kernels.base.paths import Paths
from space_kernels.config.settings import Config, load_config, parse_config, read_config
from space_kernels.errors import SpaceKernelsError

log = logging.getLogger(__name__)


class ConfigSource:
    def __init__(self, paths: Paths) -> None:
        # The copy is for the next daemon, which needs the same store and key.
        self._file, self._copy = paths.config_file, paths.state / "last-good-config.toml"
        self._good: bytes | None = None
        self._logged = ""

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
        return config

    def current(self) -> Config:
        """Raises only if there has never been a good one."""
        try:
            return self.checked()
        except SpaceKernelsError:
            with contextlib.suppress(OSError, SpaceKernelsError):
                good = self._copy.read_bytes() if self._good is None else self._good
                return parse_config(good, self._file.parent)
            raise

    def problem(self) -> SpaceKernelsError | None:
        try:
            self.checked()
        except SpaceKernelsError as error:
            return error
        return None
