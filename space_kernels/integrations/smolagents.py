"""A kernel as a smolagents executor: `CodeAgent(tools, model, executor=SpaceExecutor(kernel))`."""

import json
from collections.abc import Sequence

from smolagents import AgentError, AgentLogger, LogLevel
from smolagents.local_python_executor import CodeOutput
from smolagents.remote_executors import RemotePythonExecutor

import space_kernels

__all__ = ["SpaceExecutor"]
_MISSING = """import importlib.util as _util, json as _json
print(_json.dumps([name for name in {!r} if not _util.find_spec(name.partition(".")[0])]))"""


class SpaceExecutor(RemotePythonExecutor):  # type: ignore[misc]
    """The kernel stays yours to close. Nothing that it sends is ever unpickled."""

    def __init__(
        self,
        kernel: space_kernels.Kernel,
        additional_imports: Sequence[str] = (),
        *,
        logger: AgentLogger | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__([*additional_imports], logger or AgentLogger(LogLevel.ERROR))
        self._kernel, self._timeout = kernel, timeout
        self.installed_packages = self.install_packages([*additional_imports])

    def install_packages(self, additional_imports: list[str]) -> list[str]:
        """What the image has needs no package index."""
        printed = self._kernel.run(_MISSING.format(additional_imports)).stdout
        if missing := [each for each in additional_imports if each in json.loads(printed or "[]")]:
            done = self._kernel.exec(["python", "-m", "pip", "install", "--", *missing])
            if done.exit_code:
                raise AgentError(f"Could not install {missing}: {done.stderr}", self.logger)
        return additional_imports

    def run_code_raise_errors(self, code: str) -> CodeOutput:
        result = self._kernel.run(code, timeout=self._timeout)
        logs, error = result.stdout + result.stderr, result.error
        if error and error.name == self.FINAL_ANSWER_EXCEPTION:
            return CodeOutput(self._deserialize_final_answer(error.message), logs, True)
        if error:
            raise AgentError(f"{logs}{error.traceback or error}", self.logger)
        values = (each for each in result.outputs if each["output_type"] == "execute_result")
        return CodeOutput(
            next((each["data"].get("text/plain") for each in values), None), logs, False
        )
