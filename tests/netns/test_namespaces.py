import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from space_kernels.base import libc, programs
from space_kernels.base.threads import in_own_thread
from space_kernels.netns import layout, tap
from space_kernels.netns.namespaces import Namespaces
from tests.support.proc import links_in
from tests.support.reach import in_user_namespace

ROOT = Path(__file__).parents[2]
# Another user's id and no capabilities, but still the owner of the files that we own.
AS_ORDINARY_USER = in_user_namespace("--map-user=1000", "--map-group=1000")

# Opens the tap as a VMM does, and asks for the gateway's MAC as a guest does.
VMM = f"""if True:
    import fcntl, json, select, socket, struct
    tap = open("/dev/net/tun", "r+b", buffering=0)
    fcntl.ioctl(tap, 0x400454CA, struct.pack("16sH22x", b"{layout.TAP}", 0x1002))
    mac = bytes.fromhex("{layout.GUEST_MAC}".replace(":", ""))
    question = (
        b"\\xff" * 6 + mac + bytes.fromhex("08060001080006040001")
        + mac + socket.inet_aton("{layout.GUEST_ADDRESS}")
        + bytes(6) + socket.inet_aton("{layout.GATEWAY_ADDRESS}")
    )
    while tap.write(question) and not select.select([tap], [], [], 0.2)[0]:
        pass
    print(json.dumps({{
        "mac": tap.read(2048)[22:28].hex(":"),
        "routes": len(open("/proc/net/route").readlines()) - 1,
        "capable": "CapEff:\\t0000000000000000" not in open("/proc/self/status").read(),
    }}))
"""
DAEMON = """if True:
    import asyncio, subprocess, sys
    from space_kernels.netns.namespaces import Namespaces

    async def main():
        namespaces = Namespaces()
        if obstacle := await namespaces.obstacle():
            assert await namespaces.obstacle() is obstacle
            return print(obstacle)
        namespace = await namespaces.create()
        (await namespace.new_socket()).close()
        command = [*namespace.command_prefix, sys.executable, "-c", sys.argv[1]]
        subprocess.run(command, pass_fds=namespace.pass_fds, check=True)
        sys.stdin.read()

    asyncio.run(main())
"""
# Leaves a process in a namespace, as a killed daemon does, and takes the namespace over.
TWO_DAEMONS = """if True:
    import asyncio, socket, subprocess
    from space_kernels.netns.namespaces import Namespaces

    def place_of(sock):
        return sock.getsockopt(socket.SOL_SOCKET, 71, 8)  # SO_NETNS_COOKIE

    async def main():
        first, second = Namespaces(), Namespaces()
        old = await first.create()
        place, address = place_of(old.listener), old.listener.getsockname()
        command = [*old.command_prefix, "sh", "-c", "echo; read line"]
        with subprocess.Popen(command, pass_fds=old.pass_fds, stdin=-1, stdout=-1) as vmm:
            vmm.stdout.readline()
            old.close()
            await first.close()
            new = await second.adopt(vmm.pid)
            sockets = (new.listener, new.dns_socket, await new.new_socket())
            print({place_of(each) for each in sockets} == {place})
            print(new.listener.getsockname() == address)

    asyncio.run(main())
"""


def run_daemon(world, *prefix):
    return world.host.run(*prefix, sys.executable, "-c", DAEMON, VMM, cwd=ROOT, input="").stdout


@pytest.mark.parametrize("prefix", [[], AS_ORDINARY_USER], ids=["root", "ordinary user"])
def test_a_vmm_finds_a_tap_and_no_route_out(world, prefix):
    seen = json.loads(run_daemon(world, *prefix))

    assert seen == {"mac": layout.TAP_MAC, "routes": 1, "capable": not prefix}


@pytest.mark.parametrize("prefix", [[], AS_ORDINARY_USER], ids=["root", "ordinary user"])
def test_a_later_daemon_can_listen_and_dial_in_a_running_vms_namespace(world, prefix):
    done = world.host.run(*prefix, sys.executable, "-c", TWO_DAEMONS, cwd=ROOT)

    assert done.stdout.split() == ["True", "True"]


def test_a_namespace_that_apparmors_listed_program_has_made_serves_as_well(world, tmp_path):
    (listed := tmp_path / "unshare").write_text(
        f'#!/bin/sh\ntouch {tmp_path}/ran; exec unshare "$@"'
    )
    listed.chmod(0o755)
    (tmp_path / "sitecustomize.py").write_text(
        f"from space_kernels.netns import apparmor; apparmor.UNSHARE = {str(listed)!r}"
    )

    seen = json.loads(run_daemon(world, *AS_ORDINARY_USER, "env", f"PYTHONPATH={tmp_path}:{ROOT}"))

    assert seen == {"mac": layout.TAP_MAC, "routes": 1, "capable": False}
    assert (tmp_path / "ran").exists()


def test_a_host_without_a_tap_says_how_to_get_one(world):
    hide = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /dev/net && exec "$@"', "sh"]

    assert "modprobe tun" in run_daemon(world, *hide)


def test_a_host_without_namespaces_says_how_to_get_them(world):
    # The limit is that of a user namespace made for this test.
    script = 'echo 0 > /proc/sys/user/max_net_namespaces && exec "$@"'
    prefix = [*in_user_namespace("--map-root-user"), "sh", "-c", script, "sh"]

    assert "Allow user namespaces" in run_daemon(world, *prefix)


def test_a_host_without_nft_says_how_to_get_it(world, monkeypatch):
    find = programs.find
    monkeypatch.setattr(programs, "find", lambda name: None if name == "nft" else find(name))

    assert "install nftables" in world.loop.wait(Namespaces().obstacle()).fix


def test_the_helper_ends_with_the_daemon(world):
    command = [sys.executable, "-c", DAEMON, "print()"]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with world.host.call(subprocess.Popen, command, cwd=ROOT, **pipes) as daemon:
        daemon.stdout.readline()
        children = psutil.Process(daemon.pid).children()
        daemon.kill()
        # The helper shares this pipe, so its end is the helper's.
        assert daemon.stdout.read() == b""

    assert children


def test_a_closed_namespace_is_held_by_nobody_and_a_dead_helper_is_replaced(world):
    def held(process):
        return {*links_in(f"/proc/{process.pid}/fd"), os.readlink(f"/proc/{process.pid}/ns/net")}

    me, namespaces = psutil.Process(), Namespaces()
    others = set(me.children())
    namespace = world.loop.wait(namespaces.create())
    (helper,) = set(me.children()) - others
    name = os.readlink(f"/proc/self/fd/{namespace.pass_fds[0]}")
    assert name in held(me)

    # A second request shows that the helper has finished with the first.
    second = world.loop.wait(namespaces.create())
    namespace.close()
    assert name not in held(me) | held(helper)

    helper.send_signal(signal.SIGKILL)
    os.waitid(os.P_PID, helper.pid, os.WEXITED | os.WNOWAIT)
    world.loop.wait(namespaces.create()).close()
    second.close()
    world.loop.wait(namespaces.close())
    assert set(me.children()) <= others


def test_a_jail_s_thread_gives_the_tap_to_its_uid_and_keeps_nothing_open(world):
    namespace = world.loop.wait(world.namespaces.create())
    show = [*namespace.command_prefix, "ip", "-json", "-details", "address", "show", layout.TAP]

    def give():
        libc.call("setns", namespace.pass_fds[0], libc.CLONE_NEWNET)
        before = set(os.listdir("/proc/self/fd"))
        tap.give_to(54321)
        return set(os.listdir("/proc/self/fd")) - before

    with contextlib.closing(namespace):
        left_open = in_own_thread(give).result()
        (shown,) = json.loads(subprocess.check_output(show, pass_fds=namespace.pass_fds))

    assert shown["linkinfo"]["info_data"]["user"] == 54321
    assert shown["address"] == layout.TAP_MAC
    assert [each["local"] for each in shown["addr_info"]] == [layout.GATEWAY_ADDRESS]
    assert not left_open
