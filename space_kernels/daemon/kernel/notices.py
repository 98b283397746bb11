"""What a notebook is told when its kernel meets a limit, is blocked or is rewound."""

import os
import re
import shlex
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from space_kernels.base.text import printable
from space_kernels.base.units import format_size
from space_kernels.config.settings import Profile
from space_kernels.egress.decisions import Remedy
from space_kernels.egress.rules import PACKAGE_INDEX
from space_kernels.errors import SpaceKernelsError
from space_kernels.history.rewind import Report
from space_kernels.link.jupyter import Message
from space_kernels.protocol.calls import ROLLBACK

REWOUND, NOT_SAVED, PROFILE, FILES = "rewound", "not_saved", "profile", "files"
MEMORY, UNDO, OUTPUT = "memory", "undo", "output"
_WHERE_IT_IS = (REWOUND, ROLLBACK)
FILES_STAYED, FILES_WENT_BACK = "Workspace files were not rewound.", "Files were rewound too."
DRAFT_WENT_BACK = "Its draft was rewound too."
RESTARTED = "The kernel was restarted from outside this notebook, so its variables are gone."
_MOST_NAMED = 20
_SEARCHED = 4096  # an error ends a cell's output, so only the end of a message is read
_NO_RESOLVER = b"Temporary failure in name resolution"
_PRESIGNED = re.compile(rb"(?:X-Amz-Credential|AWSAccessKeyId)=([\w-]+)")


def _raise_it(profile: Profile, setting: str) -> str:
    size = format_size(getattr(profile, setting))
    place = f"profiles.{profile.name}.{setting}"
    return f"raise {place} (now {size}) in config.toml and start a new kernel."


def out_of_memory(profile: Profile) -> str:
    return f"The VM ran out of memory. Use less, or {_raise_it(profile, 'memory')}"


def with_another(pending: Mapping[str, str], kind: str, text: str) -> dict[str, str]:
    """The last of each kind holds, and only the last of those that say where the kernel is."""
    outdated = _WHERE_IT_IS if kind in _WHERE_IT_IS else ()
    return {each: pending[each] for each in pending if each not in outdated} | {kind: text}


def _when(seconds: float) -> str:
    return time.strftime("%F %T %Z", time.localtime(seconds))


def rewound(cause: str, to: float, snapshot: str | None, files: str) -> str:
    where = _when(to) + (f", in the snapshot {snapshot}" if snapshot else "")
    return (
        f"{cause.rstrip('.')}, so this kernel is back where it was at {where}. Any cell that was "
        f"running then carries on. {files}"
    )


def _some(names: Iterable[str]) -> str:
    shown = [printable(name).replace("\n", "\\n") for name in sorted(names)]
    more = f" and {len(shown) - _MOST_NAMED:,} more" if len(shown) > _MOST_NAMED else ""
    return ", ".join(shown[:_MOST_NAMED]) + more


def about_rewind(report: Report, hosts: Sequence[str]) -> list[str]:
    """All that is not as it was."""
    by_reason = defaultdict(list)
    for path, why in report.left.items():
        by_reason[why].append(os.fsdecode(path))
    texts = [f"Not put back, as {why}: {_some(paths)}" for why, paths in by_reason.items()]
    if report.irreversible:
        texts.append(f"Too large to keep for a redo: {_some(report.irreversible)}")
    if report.has_gap:
        texts.append("Part of the history of files is missing, so some changes to them remain.")
    if hosts:
        texts.append(f"The kernel has used the network, which cannot be taken back: {_some(hosts)}")
    return texts


def draft_kept(kernel_id: str, keep: float, *, is_sure: bool) -> SpaceKernelsError:
    return SpaceKernelsError(
        f"Kernel {kernel_id} {'has' if is_sure else 'may have'} ended with changes that were not "
        f"applied. They are kept until {_when(time.time() + keep)}.",
        f"See them with `space-kernels changes {kernel_id}`, and write them with `apply`.",
    )


def older_disk(saved: float | None, *, has_draft: bool) -> str:
    now = "is new" if saved is None else f"is as it was at {_when(saved)}"
    files = "So is its draft." if has_draft else "Workspace files are unchanged."
    return f"This kernel's VM was lost, so its own disk {now}. {files}"


def _allowing(rule: str, kernel_id: str) -> str:
    return "run on the host: " + shlex.join(["space-kernels", "egress", "allow", kernel_id, rule])


def blocked(what: str, remedy: Remedy, kernel_id: str) -> str:
    is_index = remedy.rule == PACKAGE_INDEX
    if not (remedy.rule and remedy.allowable):
        advice = (
            " This kernel may not use the package index. Choose one whose profile has "
            f'package_index = true, or has "{PACKAGE_INDEX}" in may_allow.'
        )
        return f"Blocked: the sandbox refused {what}.{advice if is_index else ''}"
    aim = "let pip read the host's package index, with variables kept" if is_index else "allow it"
    return f"Blocked {what}. To {aim}, {_allowing(remedy.rule, kernel_id)}"


def failed(what: str, reason: str, remedy: Remedy, kernel_id: str) -> str:
    """The rules allowed it. The only rule that can still help is one for pass-through."""
    text = f"{what} failed: {reason}."
    if not remedy.rule:
        return text
    text += " With pass-through the client talks to the server itself, and cannot use secrets."
    if remedy.allowable:
        return f"{text} For that, {_allowing(remedy.rule, kernel_id)}"
    return f'{text} For that, start a kernel whose profile allows "{remedy.rule}".'


def about_no_network(message: Message) -> str | None:
    """A VM with no network device has no gateway to say what was refused."""
    if message.type in ("error", "stream") and _NO_RESOLVER in message.frames[3][-_SEARCHED:]:
        return (
            "This kernel has no network, and so no package index, because its host could not give "
            "it one. `space-kernels doctor` says what the host lacks. pip can still install a "
            "wheel from the workspace."
        )
    return None


def about(message: Message, profile: Profile) -> str | None:
    if message.type == "error" and message.content.get("ename") == "MemoryError":
        return out_of_memory(profile)
    if message.type in ("error", "stream") and (
        b"No space left on device" in message.frames[3][-_SEARCHED:]
    ):
        return (
            f"A disk is full. If it is the VM's own, delete files or {_raise_it(profile, 'disk')}"
        )
    return None


def about_presigned(message: Message, signs_for: Callable[[str], bool]) -> str | None:
    """`signs_for` says whether the host holds the real key of a key id."""
    is_shown = message.type in ("stream", "execute_result", "display_data")
    link = _PRESIGNED.search(message.frames[3][-_SEARCHED:]) if is_shown else None
    if link and signs_for(link[1].decode()):
        return (
            "This presigned URL was signed with a placeholder, so it does not work outside this "
            "kernel. To share a link, run on the host: aws s3 presign s3://BUCKET/KEY"
        )
    return None


def about_bridged(message: Message) -> str | None:
    """pip advises a restart, which here would undo its work."""
    if message.type == "stream" and b"Successfully installed " in message.frames[3][-_SEARCHED:]:
        return (
            "In this client a restart gives a new VM, without these packages. Import them with no "
            "restart, or keep them in an image: space-kernels image build NAME -r requirements.txt"
        )
    return None
