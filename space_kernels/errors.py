"""The error that every part of the package raises for a fault that a user can act on."""


class SpaceKernelsError(Exception):
    """Names a cause and its fix. `detail` holds supporting text, such as the tail of a log."""

    def __init__(self, cause: str, fix: str, detail: str = "") -> None:
        super().__init__(cause, fix, detail)
        self.cause, self.fix, self.detail = cause, fix, detail

    def __str__(self) -> str:
        return f"{self.cause} {self.fix}\n{self.detail}".rstrip()


class NotFound(SpaceKernelsError):
    """There is no such kernel, snapshot or profile, or it is another user's."""


class NotPermitted(SpaceKernelsError):
    """A profile, a kernel's limits or a quota forbids it."""


class BadInput(SpaceKernelsError):
    """An argument makes no sense."""


class Unreachable(SpaceKernelsError):
    """The daemon is down, or is stopping. It may come back, with its kernels."""
