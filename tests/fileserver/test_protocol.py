"""Workspace calls on a system daemon: whose rights they have, and what a bad server can do."""

import asyncio
import contextlib
import dataclasses
import errno
import functools
import inspect
import json
import os
import signal
import socket
import stat
import struct
from pathlib import Path

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.daemon.workspace import remote
from space_kernels.protocol.fileserver import framed
from space_kernels.workspace import calls
from space_kernels.workspace.calls import APPEND, EXCLUSIVE, LOOKUP, MAKE, OK, READ, STAT, WRITE
from space_kernels.workspace.host.shares import Share
from tests.fileserver.rig import NAME, PROFILE, Rig
from tests.support.events import wait_for_exit
from tests.support.notebook import PATIENCE
from tests.support.system import running_system

UID = 54321
FILE = stat.S_IFREG | 0o644


def rigged(test):
    async def run(**fixtures):
        with Rig() as rig:
            await asyncio.wait_for(test(rig, **fixtures), PATIENCE)

    wrapper = functools.wraps(test)(lambda **fixtures: asyncio.run(run(**fixtures)))
    wrapper.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return wrapper


def refusal(code):
    return [bytes([code])]


def share_of(rig):
    return Share(str(rig.home), True, (), (), porter=NAME)


async def next_channel(impostor):
    _, (fd,), *_ = await asyncio.to_thread(socket.recv_fds, impostor, 1, 1)
    return socket.socket(fileno=fd)


def said(answer):
    return framed([json.dumps(answer).encode()])


@rigged
async def test_calls_have_the_callers_rights_in_a_folder_that_the_daemon_cannot_see(rig):
    server = await rig.start_server(uid=UID)
    guest = await rig.guest(share := await rig.plan())
    inside = Path(f"/proc/{server.pid}/root{rig.home}")
    data = os.urandom(calls.MAX_DATA)

    assert (await guest.call(MAKE, b"/made", mode=FILE))[0] == OK
    assert await guest.call(WRITE, b"/made", data) == [OK]
    assert await guest.call(READ, b"/made", size=len(data)) == [OK, data]
    assert await guest.call(READ, b"/roots", size=6) == refusal(errno.EACCES)
    assert await guest.call(WRITE, b"/roots", b"x") == refusal(errno.EACCES)
    assert b"secret" not in await guest.call(LOOKUP, b"/roots")
    await guest.call(MAKE, b"/sub", mode=stat.S_IFDIR | 0o755)

    assert await rig.workspaces.cwd(share, f"{rig.home}/sub") == f"{rig.home}/sub"
    assert ((inside / "made").stat().st_uid, (inside / "made").stat().st_gid) == (UID, UID)
    assert list(rig.home.iterdir()) == []


@rigged
async def test_a_folder_that_only_the_daemon_could_read_gives_the_guest_nothing(rig):
    (rig.folder / "closed/inner").mkdir(parents=True)
    (rig.folder / "closed/key").write_text("secret")
    (rig.folder / "closed").chmod(0o700)
    await rig.start_server(uid=UID)

    with pytest.raises(SpaceKernelsError, match="cannot be opened: Permission denied"):
        await rig.guest(await rig.plan(cwd=rig.folder / "closed/inner"))
    guest = await rig.guest(await rig.plan(cwd=rig.folder / "closed"))
    assert await guest.call(READ, b"/key", size=6) == refusal(errno.EACCES)


@rigged
async def test_the_profile_and_the_hidden_paths_hold_as_on_ones_own_daemon(rig):
    odd = rig.home / os.fsdecode(b"not \xff UTF-8")
    for name in (".git", "keys", odd):
        (rig.home / name).mkdir()
    await rig.start_server()
    profile = dataclasses.replace(PROFILE, workspace="ro", workspace_root="project")

    share = await rig.plan(profile, cwd=odd, private=[str(rig.home / "keys")])
    guest = await rig.guest(share)

    assert (share.root, await rig.workspaces.cwd(share, str(odd))) == (str(rig.home), str(odd))
    assert await guest.call(STAT, b"/keys") == refusal(errno.ENOENT)
    assert await guest.call(MAKE, b"/new", mode=FILE) == refusal(errno.EROFS)
    assert [(n.reason, n.path) for n in guest.notices] == [("read_only", f"{rig.home}/new")]


@rigged
async def test_a_kernel_from_an_earlier_release_is_served_as_it_was(rig):
    await rig.start_server()
    guest = await rig.guest(await rig.plan(), agent=1)

    assert (await guest.call(MAKE, b"/new", mode=FILE))[0] == OK
    assert await guest.call(MAKE, b"/.zarray", mode=FILE) == refusal(calls.KEEP)


@rigged
async def test_a_file_server_from_an_earlier_release_is_refused_by_name(rig):
    impostor = rig.impostor()
    located = {"root": str(rig.home), "conceal": []}
    for work, result in ((rig.plan, located), (lambda: rig.guest(share_of(rig)), True)):
        asking = asyncio.create_task(work())
        with await next_channel(impostor) as channel:
            channel.sendall(said({"result": result}))
            with pytest.raises(SpaceKernelsError, match="older than the daemon's"):
                await asking


def test_a_profile_with_no_workspace_needs_no_file_server_and_shows_no_file(tmp_path):
    (tmp_path / "file").touch()
    with running_system("process") as system:
        kernel = system.user(os.getuid()).start("small", cwd=tmp_path)  # it holds no file server

        assert kernel.value("os.path.exists('file')", "import os") is False


@rigged
async def test_calls_wait_for_a_file_server_in_their_own_place_also_across_a_suspend(rig):
    (rig.home / "there").touch()
    rig.impostor("another server/first")
    guest = await rig.guest(share_of(rig))
    assert not guest.files.waiting
    guest.send(calls.pack(MAKE, b"/there", flags=EXCLUSIVE, mode=FILE))
    guest.send(calls.pack(MAKE, b"/new", mode=FILE))
    await asyncio.sleep(0)
    assert guest.files.waiting

    await guest.files.drain()
    guest.files.close()
    await rig.guest(share_of(rig), guest)
    await rig.start_server("/after the next login")

    assert await guest.reply() == refusal(errno.EEXIST)  # so it did not count as a repeat
    assert (await guest.reply())[0] == OK
    assert not guest.files.waiting


@rigged
async def test_a_call_whose_file_server_died_before_replying_takes_effect_once(rig):
    (rig.home / "log").touch()
    guest, impostor = await rig.guest(share_of(rig)), rig.impostor()
    guest.send(calls.pack(WRITE, b"/log", b"line\n", flags=APPEND))
    with impostor, await next_channel(impostor) as channel:
        await asyncio.to_thread(channel.recv, 2**16)
        channel.sendall(said({"result": 2}))
        assert b"line" in await asyncio.to_thread(channel.recv, 2**16)
        (rig.home / "log").write_text("line\n")

    await rig.start_server()

    assert await guest.reply() == [OK]
    assert (rig.home / "log").read_text() == "line\n"


@rigged
async def test_a_hung_file_server_holds_up_no_suspend_and_does_nothing_late(rig, monkeypatch):
    hung = await rig.start_server(linger=0.1, held=True)
    guest = await rig.guest(await rig.plan())
    await guest.call(MAKE, b"/file", mode=FILE)
    hung.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, hung.pid, os.WSTOPPED)
    guest.send(calls.pack(WRITE, b"/file", b"old"))

    monkeypatch.setattr(remote, "BRIEF_SECONDS", 0.05)
    await guest.files.drain()
    guest.files.close()
    await rig.guest(share_of(rig), guest)
    await rig.start_server()
    await rig.plan()
    assert await guest.reply() == [OK]
    assert await guest.call(WRITE, b"/file", b"new") == [OK]
    hung.holder.close()
    hung.send_signal(signal.SIGCONT)

    await asyncio.to_thread(wait_for_exit, hung.pid)
    assert (rig.home / "file").read_text() == "new"


@rigged
async def test_a_file_server_comes_back_to_a_new_daemon_and_leaves_when_nothing_needs_it(rig):
    server = await rig.start_server(linger=0.2, held=True)
    await rig.plan()
    rig.workspaces.close()
    await rig.admit()
    guest = await rig.guest(await rig.plan())

    server.holder.close()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.to_thread(server.wait, PATIENCE), 0.6)
    assert (await guest.call(STAT, b""))[0] == OK
    guest.files.close()

    assert await asyncio.to_thread(server.wait) == 0


@rigged
async def test_a_folder_that_the_next_file_server_lacks_fails_calls_until_it_is_back(rig):
    guest = await rig.guest(share_of(rig))
    rig.home.rmdir()
    await rig.start_server()

    assert await guest.call(STAT, b"") == refusal(errno.ENOENT)
    rig.home.mkdir()
    assert (await guest.call(STAT, b""))[0] == OK


@rigged
async def test_malformed_calls_get_an_errno(rig):
    await rig.start_server()
    guest = await rig.guest(await rig.plan())

    for call in ([], [b""], [b"x", b"", b""], [bytes(2**20)] * 4):
        guest.send(call)
        assert await guest.reply() == refusal(errno.EINVAL)


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        struct.pack("<II", 2**31, 1),
        framed([b"[" * 100_000]),
        framed([b"\xff"]),
        said({}),
        said({"result": {"root": 7, "conceal": []}}),
        said({"result": {"root": "/tmp", "conceal": ["x" * 2**18]}}),
        *(
            said({"result": {"root": root, "conceal": [], "real": "/tmp"}})
            for root in ("", "/", "/opt", "/tmp/..")
        ),
    ],
    ids=lambda answer: repr(bytes(answer[:48])),
)
@rigged
async def test_a_file_server_that_lies_about_the_plan_gets_an_error(rig, answer):
    impostor = rig.impostor()
    planning = asyncio.create_task(rig.plan())
    with await next_channel(impostor) as channel:
        await asyncio.to_thread(channel.recv, 2**16)
        await asyncio.to_thread(channel.sendall, answer)

    with pytest.raises(SpaceKernelsError, match=r"no usable answer|cover the guest's own system"):
        await planning


@rigged
async def test_a_file_servers_error_stays_text_and_its_silence_has_a_limit(rig, monkeypatch):
    impostor = rig.impostor()
    planning = asyncio.create_task(rig.plan())
    with await next_channel(impostor) as channel:
        channel.sendall(said({"error": ["\x1b]0;title\x07", "x" * 10**5]}))
        with pytest.raises(SpaceKernelsError) as caught:
            await planning
    assert "\x1b" not in str(caught.value)
    assert len(str(caught.value)) < 10**4

    monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0.01)
    for name in (NAME, "/nobody"):
        with pytest.raises(SpaceKernelsError, match="no usable answer"):
            await rig.plan(name=name)


@rigged
async def test_a_file_server_that_answers_without_reading_is_cut_off(rig):
    guest, impostor = await rig.guest(share_of(rig)), rig.impostor()
    guest.send(calls.pack(WRITE, b"/file", bytes(calls.MAX_DATA)))
    with await next_channel(impostor) as channel:
        channel.sendall(said({"result": 2}) + framed([OK, b""]))
        await guest.reply()

        with contextlib.suppress(ConnectionError):
            assert len(await asyncio.to_thread(channel.makefile("rb").read)) < calls.MAX_DATA


@rigged
async def test_a_user_holds_a_bounded_number_of_the_daemons_descriptors(rig):
    oldest, *_, talker = [rig.impostor() for _ in range(remote.MOST_SERVERS + 1)]
    talker.sendall(b"more")

    for dropped in (oldest, talker):
        with contextlib.suppress(ConnectionError):
            assert await asyncio.to_thread(dropped.recv, 1) == b""
