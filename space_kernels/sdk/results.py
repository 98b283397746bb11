"""Turns a cell's messages into what a notebook would show. They come from the guest, unchecked."""

import base64
import contextlib
import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any

import msgspec
from nbformat import NotebookNode, from_dict

_MOST_OUTPUTS = 100_000
# An error is kept past the cap, so each of its parts has this one.
_LONGEST_ERROR = 20_000
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))?")


@dataclass(frozen=True)
class CellError:
    """Why a cell failed. `name` is an exception's class, or one of ours, such as `Timeout`."""

    name: str
    message: str
    traceback: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{self.name}: {self.message}"


@dataclass(frozen=True)
class Result:
    """`outputs` are nbformat's. `truncated` says that some output is missing from them."""

    outputs: list[NotebookNode]
    error: CellError | None
    truncated: bool
    execution_count: int | None

    @property
    def text(self) -> str:
        """All the outputs in order, tracebacks included, without escape sequences."""
        parts = [output_text(output) for output in self.outputs]
        if parts and self.outputs[-1]["output_type"] != "stream":
            parts[-1] = parts[-1].removesuffix("\n")
        return _ESCAPES.sub("", "".join(parts))

    def _stream(self, name: str) -> str:
        return "".join(each["text"] for each in self.outputs if each.get("name") == name)

    @property
    def stdout(self) -> str:
        return self._stream("stdout")

    @property
    def stderr(self) -> str:
        return self._stream("stderr")

    @property
    def images(self) -> list[bytes]:
        """The PNG or JPEG of each output that has one. They are the guest's bytes."""
        found = []
        for data in (each.get("data", {}) for each in self.outputs):
            with contextlib.suppress(KeyError, ValueError, TypeError):
                found.append(base64.b64decode(data.get("image/png") or data["image/jpeg"]))
        return found

    def to_dict(self) -> dict[str, Any]:
        """Fit for JSON, with `images` in base64."""
        plain = {"text": self.text, "stdout": self.stdout, "stderr": self.stderr}
        return plain | {
            "images": [base64.b64encode(each).decode() for each in self.images],
            "outputs": json.loads(json.dumps(self.outputs)),
            "error": self.error and asdict(self.error),
            "truncated": self.truncated,
            "execution_count": self.execution_count,
        }


def output_text(output: dict[str, Any]) -> str:
    if output["output_type"] == "stream":
        return str(output["text"])
    if output["output_type"] == "error":
        return "\n".join(map(str, output["traceback"])) + "\n"
    data = output["data"]
    return f"{data.get('text/plain', list(data))}\n"


class _Stream(msgspec.Struct):
    name: str
    text: str


class _Display(msgspec.Struct):
    data: dict[str, Any]
    metadata: dict[str, Any] = {}


class _Value(_Display):
    execution_count: int | None = None


class _Error(msgspec.Struct):
    ename: str = "Error"
    evalue: str = ""
    traceback: list[str] = []


_SHAPES: dict[str, type[msgspec.Struct]] = {
    "stream": _Stream,
    "display_data": _Display,
    "execute_result": _Value,
    "error": _Error,
}


def _as_output(kind: str, content: dict[str, Any]) -> NotebookNode:
    fields = msgspec.structs.asdict(msgspec.convert(content, _SHAPES[kind]))
    output: NotebookNode = from_dict({"output_type": kind, **fields})
    return output


def _shortened(text: str) -> str:
    half = _LONGEST_ERROR // 2
    return text if len(text) <= _LONGEST_ERROR else f"{text[:half]}\n...\n{text[-half:]}"


def _short_error(error: NotebookNode) -> NotebookNode:
    traceback = error.traceback
    if len(whole := "\n".join(traceback)) > _LONGEST_ERROR:
        traceback = [_shortened(whole)]
    parts = {"ename": _shortened(error.ename), "evalue": _shortened(error.evalue)}
    return _as_output("error", parts | {"traceback": traceback})


def error_of(reply: dict[str, Any]) -> CellError | None:
    """The error that the content of an `execute_reply` reports."""
    if reply.get("status") == "ok":
        return None
    if reply.get("status") in ("abort", "aborted"):
        return CellError("Aborted", "The cell did not run, as another client's had just failed.")
    try:
        error = _short_error(_as_output("error", reply))
    except msgspec.ValidationError:
        return CellError("Error", "The kernel's reply was malformed.")
    return CellError(error.ename, error.evalue, _ESCAPES.sub("", "\n".join(error.traceback)))


@dataclass
class _Kept:
    output: NotebookNode
    size: int = 0
    # A stream's text, which is joined only at the end.
    pieces: list[str] = field(default_factory=list)


class Outputs:
    """Keeps the first `cap` characters of a cell's outputs, and its last error."""

    def __init__(self, cap: float) -> None:
        self._cap = cap
        self._clear()

    def _clear(self) -> None:
        self._kept: list[_Kept] = []
        self._displays: dict[str, list[_Kept]] = {}
        self._late_error: NotebookNode | None = None
        self._room = self._cap
        self._clear_at_next = self.truncated = False

    def add(self, kind: str, content: dict[str, Any]) -> NotebookNode | None:
        """Takes any iopub message, and returns the output that it holds, if it holds one."""
        if kind == "clear_output":
            if content.get("wait"):
                self._clear_at_next = True
            else:
                self._clear()
        is_update = kind == "update_display_data"
        if not is_update and kind not in _SHAPES:
            return None
        try:
            output = _as_output("display_data" if is_update else kind, content)
            size = len(output.text if kind == "stream" else json.dumps(output))
        except (msgspec.ValidationError, RecursionError):
            self.truncated = True
            return None
        transient = content.get("transient")
        display = transient.get("display_id") if isinstance(transient, dict) else None
        display = display[:256] if isinstance(display, str) and "data" in output else None
        if self._clear_at_next and not is_update:
            self._clear()
        if display:
            self._update(display, output, size)
        if size and not is_update:
            self._keep(output, size, display)
        return output

    def _update(self, display: str, output: NotebookNode, size: int) -> None:
        for kept in self._displays.get(display, ()):
            if size - kept.size > self._room:
                self.truncated = True
                return
            kept.output.update(data=output.data, metadata=output.metadata)
            self._room, kept.size = self._room + kept.size - size, size

    def _keep(self, output: NotebookNode, size: int, display: str | None) -> None:
        has_place = len(self._kept) < _MOST_OUTPUTS
        if output.output_type == "stream" and has_place and self._room:
            self._keep_text(output.name[:256], output.text)
        elif size <= self._room and has_place:
            self._room -= size
            self._kept.append(_Kept(NotebookNode(output), size))
            if display:
                self._displays.setdefault(display, []).append(self._kept[-1])
        elif output.output_type == "error":
            lost, self._late_error = self._late_error, _short_error(output)
            self.truncated |= bool(lost) or self._late_error != output
        else:
            self.truncated = True

    def _keep_text(self, name: str, text: str) -> None:
        if len(text) > self._room:
            text, self.truncated = text[: int(self._room)], True
        self._room -= len(text)
        if not self._kept or self._kept[-1].output.get("name") != name:
            self._kept.append(_Kept(NotebookNode(output_type="stream", name=name)))
        self._kept[-1].pieces.append(text)

    def finished(self) -> list[NotebookNode]:
        for kept in self._kept:
            if kept.pieces:
                kept.output.text = "".join(kept.pieces)
        return [*(kept.output for kept in self._kept), *filter(None, [self._late_error])]
