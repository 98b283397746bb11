"""What a notebook is told when a file is not as it would be for a local kernel. No I/O."""

import ast
import contextlib
import os
import re
import shlex
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from space_kernels.base.text import printable
from space_kernels.errors import SpaceKernelsError
from space_kernels.workspace.host.notices import Notice
from space_kernels.workspace.host.shares import Share, is_mountable

MOST_LINES = 5  # under one cell
_MOST_PENDING, _MOST_REMEMBERED, _MOST_WANTED = 200, 2000, 20
# Programs look for many files that they can do without. Only a cell's own looks are reported.
_LOOKS = ("read_outside", "hidden_outside", "hidden", "concealed", "host_special", "kept_earlier")
_WRITES = ("write_outside", "read_only")
_BY_FOLDER = ("read_outside", "not_found", "kept_link", "own_pipe", "beside", *_WRITES)
_NOT_FOUND = re.compile(r"""No such file or directory: ('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")
_SHOW = 'add "{name}" to profiles.{profile}.workspace_show in config.toml and restart the kernel'
_SECRETS = "For a credential, use profiles.{profile}.secrets, which keeps its value on the host."
_KEPT = "`space-kernels kept` lists, exports and deletes such entries."
_ON_HOST = "Do that on the host."
_TEXTS = {
    "read_outside": "{path} is outside the folders that this kernel sees. {step}",
    "not_found": "{path} is outside the folders that this kernel sees, if the host has it. {step}",
    "write_outside": "{path} was not written: it is outside the folders that this kernel sees. "
    "{step}",
    "read_only": "{path} was not changed: this kernel may only read {folder}. {step}",
    "hidden_outside": "{path} is outside the folders that this kernel sees, and is a hidden name. "
    'To show it, set profiles.{profile}.workspace_root = "project" or share its folder, and '
    f"{_SHOW}. {_SECRETS}",
    "hidden": f"{{path}} is on the host, but hidden from this kernel. To show it, {_SHOW}. "
    f"{_SECRETS}",
    "concealed": "{path} is hidden from every kernel, because the host keeps keys there or runs "
    "what is in it. Use another folder.",
    "host_special": "{path} is a device, pipe or socket of the host, which no kernel can use. "
    "Exchange plain files, or use the network.",
    "shadows": "The host has its own {path}, which is hidden from this kernel and has not changed. "
    f"What you wrote there is kept for kernels alone. To change the host's, {_SHOW}.",
    "kept": "{path} is kept for this folder's kernels, and the host's programs do not see it. "
    f"To give them such names, {_SHOW}. {_KEPT}",
    "kept_link": "{path} is a link, pipe or socket. Those are kept for this folder's kernels, and "
    f"the host's programs do not see them. {_KEPT}",
    "kept_earlier": "Kernels kept their own {path} while that name was hidden. It is not the "
    f"host's, which this kernel now sees. {_KEPT}",
    "linked_outside": "{path} was not changed: it has another hard link that this kernel may not "
    "change. Write a copy and rename it over this name, or share the folder that holds both.",
    "host_link": "{path} is or holds a symbolic link of the host's, which could lead elsewhere if "
    f"a kernel moved or linked it. {_ON_HOST}",
    "holds_hidden": "{path} holds entries that are hidden from this kernel, so it cannot be "
    f"removed or moved there. {_ON_HOST}",
    "too_large": f"{{path}} has too many entries for a kernel to move it. {_ON_HOST}",
    "setuid": f"{{path}} did not get its setuid or setgid bit. {_ON_HOST}",
    "replaced": "Another program replaced {path} while this kernel had it open, so the kernel now "
    "uses the new file. Open it again.",
    "vanished": "Another program moved or removed {path} while this kernel had it open. "
    "Open it again.",
    "unavailable": "{detail}",
    "shared_memory": "{path} is in use by the host or another kernel. SQLite in WAL mode and LMDB "
    "share memory, so they work from one place at a time. Close the other, or use SQLite's "
    "journal_mode = DELETE.",
    "too_many_locks": "{path} was not locked: this kernel holds too many locks. Release some.",
    "lock_lost": "This kernel has lost its lock on {path}: it was forked or rolled back, or "
    "another program used the file while it was suspended. What that lock guarded fails until you "
    "close the file or its database. Then open it again.",
    "lock_retaken": "This kernel's lock on {path} was free for a while, as during a suspend. It "
    "has it again, but another program may have held it meanwhile.",
    "long_wait": "This kernel is waiting for a lock on {path} that the host or another kernel has, "
    "while it holds locks of its own. If the other waits for one of those, neither gets EDEADLK. "
    "Interrupt the kernel to end the wait.",
    "directory_lock": "{path} is a directory, and a lock on one binds only this kernel. To keep "
    "the host and other kernels out, lock a file.",
    "watched": "A program in this kernel watches the host's files with inotify, which reports only "
    "this kernel's changes. To see the others, poll, as watchdog's PollingObserver does.",
    "mapped": "{path} is mapped for writing, and that memory is not shared with the host or other "
    "kernels. They see changes after flush() or close(), and theirs can be overwritten, so write "
    "from one place at a time.",
    "own_pipe": "{path} is a pipe or socket, which connects only programs within one kernel. To "
    "reach the host or another kernel, exchange plain files, or use the network.",
    "not_kept": "The change to {path} cannot be undone: its old content could not be read, or is "
    "more than the {detail} that are kept between two snapshots. Copy such a file before you "
    "change it.",
    "not_recorded": "Some of this cell's changes to files cannot be undone. {detail}.",
    "owner": "A program in this kernel gave one of the host's files another owner, which has no "
    f"effect. {_ON_HOST}",
    "beside": "{path} is on this kernel's own disk, and ends with the kernel. To keep it, write it "
    "in the workspace, or in a folder that you add with `space-kernels share --write`.",
}

Obstacle = Callable[[str, bool], SpaceKernelsError | None]  # to sharing a folder, to write or not


def _quoted(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def text_of(notice: Notice, kernel: str, profile: str, obstacle: Obstacle) -> str:
    step, write = "", notice.reason in _WRITES
    if "{step}" in _TEXTS[notice.reason]:
        command = ["space-kernels", "share", kernel, notice.folder, *["--write"] * write]
        refusal = obstacle(notice.folder, write)
        step = f"To let it {'write' if write else 'read'} there, run on the host: "
        step = f"{refusal.cause} {refusal.fix}" if refusal else step + shlex.join(command)
    facts = {"path": notice.path, "folder": notice.folder, "detail": notice.detail, "step": step}
    name = os.path.basename(notice.path)
    return _quoted(_TEXTS[notice.reason].format(**facts, name=name, profile=profile))


def not_found(error: str, shares: Sequence[Share]) -> Notice | None:
    """For a miss that never reached the host, as in a folder that the guest lacks."""
    path = ""
    if shares and (found := _NOT_FOUND.search(error[:4096])):
        with contextlib.suppress(SyntaxError, ValueError):
            path = ast.literal_eval(found[1])
    if not path.startswith(("/", "../")) or "\0" in path:
        return None
    path = os.path.normpath(os.path.join(shares[0].root, path))
    if path.startswith("/root/") and shares[0].home:  # the guest's ~
        path = shares[0].home + path.removeprefix("/root")
    folder = os.path.dirname(path)
    is_plain = "/." not in path and folder not in ("/tmp", "/var/tmp") and is_mountable(folder)
    if is_plain and not any(each.contains(path) for each in shares):
        return Notice("not_found", path, folder)
    return None


def _subject(notice: Notice) -> tuple[str, str]:
    """Notices with one subject are told once."""
    if notice.reason == "kept":
        return notice.reason, os.path.basename(notice.path)
    if notice.reason == "mapped":
        return notice.reason, ""
    return notice.reason, notice.folder if notice.reason in _BY_FOLDER else notice.path


def _is_superseded(notice: Notice, others: Iterable[Notice]) -> bool:
    """A miss is often just the first step of a write, or of a look further down."""
    if notice.reason == "not_found":  # a guess, where the host may know
        return any(other.reason in ("read_outside", "hidden_outside", *_WRITES) for other in others)
    return notice.reason in _LOOKS and any(
        (other.reason in (*_WRITES, "shadows") and other.path == notice.path)
        or (other.reason in ("read_outside", *_WRITES) and other.path.startswith(notice.path + "/"))
        for other in others
    )


class FileNotices:
    """Collects one process's notices, and picks those that its user has yet to see."""

    def __init__(self) -> None:
        self._pending: dict[Notice, None] = {}
        self._told: set[tuple[str, str]] = set()
        self._under_this_cell: deque[Notice] = deque(maxlen=_MOST_PENDING)
        self.wanted: dict[str, bool] = {}  # folders that notices named, and whether to write

    def __bool__(self) -> bool:
        return bool(self._pending)

    def begin_cell(self) -> None:
        self._under_this_cell.clear()

    def add(self, notice: Notice, *, in_cell: bool) -> None:
        if notice.reason in ("kept", "no_longer_kept"):
            is_link = not os.path.basename(notice.path).startswith(".")
            kept = Notice("kept_link" if is_link else "kept", notice.path, notice.folder)
            if notice.reason == "no_longer_kept":  # it was a temporary file
                self._pending.pop(kept, None)
                return
            notice = kept
        is_wanted = notice.reason in _TEXTS and (in_cell or notice.reason not in _LOOKS)
        room = _MOST_PENDING // 2 if notice.reason.startswith("kept") else _MOST_PENDING
        if is_wanted and len(self._pending) < room:
            self._pending[notice] = None

    def take(self, *, has_ended: bool, has_failed: bool = False) -> list[Notice]:
        """A cell that fails hears again what it has met."""
        due = [each for each in self._pending if has_ended or not each.reason.startswith("kept")]
        for notice in due:
            del self._pending[notice]
        news: dict[tuple[str, str], Notice] = {}
        for notice in due:
            is_due = _subject(notice) not in self._told or (
                has_failed and not notice.reason.startswith("kept")
            )
            if is_due and not _is_superseded(notice, [*due, *self._under_this_cell]):
                news.setdefault(_subject(notice), notice)
        # What went wrong comes before what was only looked for.
        ordered = sorted(news.values(), key=lambda each: each.reason in _LOOKS)
        firsts = {each.reason: each for each in reversed(ordered)}.values()  # no kind goes untold
        chosen = [
            each for place, each in enumerate(ordered) if place < MOST_LINES or each in firsts
        ]
        if len(self._told) > _MOST_REMEMBERED:
            self._told.clear()
        self._told.update(map(_subject, chosen))
        self._under_this_cell.extend(chosen)
        for notice in chosen:
            if "{step}" in _TEXTS[notice.reason]:
                write = self.wanted.pop(notice.folder, False) or notice.reason in _WRITES
                self.wanted = dict([*self.wanted.items(), (notice.folder, write)][-_MOST_WANTED:])
        return chosen
