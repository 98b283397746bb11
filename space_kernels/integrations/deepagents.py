"""A kernel as a Deep Agents backend: `create_deep_agent(backend=SpaceSandbox(kernel))`."""

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

import space_kernels

__all__ = ["SpaceSandbox"]
_ERRORS = {
    FileNotFoundError: "file_not_found",
    PermissionError: "permission_denied",
    IsADirectoryError: "is_directory",
}


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(path)
    return path


class SpaceSandbox(BaseSandbox):
    """The kernel stays yours to close. With `user`, all is done as that user of the image."""

    def __init__(
        self, kernel: space_kernels.Kernel, *, user: str | None = None, timeout: int = 1800
    ) -> None:
        self._kernel, self._user, self._timeout = kernel, user, timeout

    @property
    def id(self) -> str:
        return self._kernel.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = self._timeout if timeout is None else timeout or None
        done = self._kernel.exec(f"exec 2>&1\n{command}", user=self._user, timeout=seconds)
        late = f"\nThe command was ended after {seconds} s." if done.timed_out else ""
        return ExecuteResponse(done.stdout + done.stderr + late, done.exit_code, done.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            self._kernel.files.write(_absolute(path), content, user=self._user)
        except (OSError, ValueError) as error:
            return FileUploadResponse(path, error=_name_of(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            return FileDownloadResponse(
                path, self._kernel.files.read(_absolute(path), user=self._user)
            )
        except (OSError, ValueError) as error:
            return FileDownloadResponse(path, error=_name_of(error))


def _name_of(error: Exception) -> str:
    if isinstance(error, ValueError | NotADirectoryError):
        return "invalid_path"
    return next((name for kind, name in _ERRORS.items() if isinstance(error, kind)), str(error))
