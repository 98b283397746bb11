"""Runs Python with real Firecracker: directly where KVM works, or else in an emulated KVM host.

Usage: python -m tests.kvm_host.run PYTHON-ARGUMENTS...

QEMU can emulate AMD's virtualisation, so a Linux booted under it has a working /dev/kvm.
"""

import contextlib
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from space_kernels.base import files, programs
from space_kernels.images import cpio
from space_kernels.images.build import SEARCH_PATH
from space_kernels.vmm import base, host, qemu, release
from tests.kvm_host import parts
from tests.support import libraries
from tests.support.cache import CACHE, LIBRARY, REPOSITORY, RESULTS, link_images
from tests.upgrade import released

MEMORY = "8G"
# check=off: QEMU would list each of the real processor's features that it cannot emulate.
CPU = "EPYC,+svm,+npt,check=off"
NUDGE_SECONDS = 0.25
COMMAND = """
export PATH=/work/bin:{path} NO_COLOR=1 HOME=/root LANG=C.UTF-8 PYTHONPATH=/work/repo:/work/site
# Emulated vector instructions are far slower than OpenSSL's plain code.
export OPENSSL_ia32cap='~0x1000020000000000:0' SPACE_TEST_HOST=emulated
export SPACE_IMAGE_PACKAGES=/work/packages
# jsonschema can do without it, and it would add most of a minute to each import.
rm -rf /opt/space/python/lib/python3*/site-packages/rfc3987_syntax
cd /work/repo
chown -R 0:0 .cache/data  # an ordinary user may have built the images
python -u {arguments} < /dev/null
"""


def runs_slow_tests(arguments):
    return bool({"also", "only"} & set(arguments))


def time_limit(arguments):
    """For an emulator that has frozen, in which no test's own timeout can fire."""
    is_default_lane = "pytest" in arguments and not runs_slow_tests(arguments)
    return 4500 if is_default_lane else 6 * 3600


def stage_image_packages(folder):
    """For the baseline of the benchmark that plots. The test host has the image's Python."""
    disk, root = LIBRARY.find("default").folder / "root.disk", folder.with_name("image")
    packages = "opt/space/python/lib/python3*/site-packages"
    programs.run("Unpacking the image's packages", ["unsquashfs", "-d", root, disk, packages])
    folder.symlink_to(next(root.glob(packages)).relative_to(folder.parent))


def stage(folder, arguments):
    for name in ("space_kernels", "guest", "images", "tests", "examples"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(REPOSITORY / name, folder / "repo" / name, ignore=ignored)
    shutil.copy(REPOSITORY / "pyproject.toml", folder / "repo")
    link_images(folder / "repo/.cache/data/images")
    for name in ("bin", "out", "tmp", "site/space_kernels-0.dist-info"):
        (folder / name).mkdir(parents=True)
    (folder / "repo/.cache/results").symlink_to("/work/out")
    (folder / "tmp").chmod(0o1777)
    installed = importlib.metadata.distribution("space-kernels")
    for name in ("METADATA", "entry_points.txt"):
        (folder / "site/space_kernels-0.dist-info" / name).write_text(installed.read_text(name))
    if "tests.bench" in arguments:
        stage_image_packages(folder / "packages")
    if runs_slow_tests(arguments):  # only they need these
        weed = shutil.which("weed") or Path(sys.executable).with_name("weed")
        files.link_or_copy(Path(weed), folder / "bin/weed")
        shutil.copytree(released.install(), folder / "repo" / released.SITE.relative_to(REPOSITORY))
        staged = folder / "repo" / libraries.FOLDER.relative_to(REPOSITORY)
        shutil.copytree(libraries.install(), staged, symlinks=True, copy_function=os.link)
    for program in parts.release_programs():
        files.link_or_copy(program, folder / "bin" / program.name)
    (folder / "command").write_text(
        COMMAND.format(path=SEARCH_PATH, arguments=shlex.join(arguments))
    )


def run_with_nudges(command, variables, seconds):
    """Emulated SVM can lose a timer interrupt, and the host then sleeps until another comes."""
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, bufsize=0, env=os.environ | variables
    ) as emulator:
        for _ in range(int(seconds / NUDGE_SECONDS)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                emulator.wait(NUDGE_SECONDS)
                return
            with contextlib.suppress(BrokenPipeError):
                emulator.stdin.write(b"\x11")  # XON, which a terminal neither keeps nor echoes
        emulator.kill()


def without_idle_files(arguments):
    """Importing every test there would take minutes, and some need packages that it lacks."""
    if arguments[:2] != ["-m", "pytest"]:
        return arguments
    listing = [sys.executable, *arguments, "--collect-only", "--verbosity=-2"]
    listed = subprocess.run(listing, cwd=REPOSITORY, capture_output=True, text=True, check=False)
    if listed.returncode:
        sys.exit(listed.stdout + listed.stderr)
    wanted = {line.rpartition(":")[0] for line in listed.stdout.splitlines()}
    every = (str(path.relative_to(REPOSITORY)) for path in REPOSITORY.glob("tests/**/test_*.py"))
    return [*arguments, *(f"--ignore={path}" for path in every if path not in wanted)]


def run_in_test_host(arguments):
    system, (emulator, variables) = parts.system(), parts.emulator()
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        folder = Path(scratch)
        stage(folder / "work", arguments)
        disk, initramfs = folder / "disk", folder / "initramfs"
        options = ["-q", "-t", "ext4", "-O", "^has_journal", "-d", folder / "work"]
        programs.run("Making the test host's disk", ["mke2fs", *options, disk, "60G"])
        init = cpio.archive({"init": Path(__file__).with_name("init.sh").read_bytes()})
        initramfs.write_bytes(cpio.joined((system / "initramfs").read_bytes(), init))
        command = [
            *(*emulator, "-nodefaults", "-no-reboot", "-display", "none"),
            # One CPU: with two, QEMU 7.2 now and then crashes a Linux that patches its own code.
            *("-accel", "tcg", "-cpu", CPU, "-smp", "1", "-m", MEMORY),
            *("-machine", "microvm,acpi=on,rtc=on", "-serial", "stdio"),
            *("-global", "virtio-mmio.force-legacy=false"),
            *("-kernel", system / "vmlinux", "-initrd", initramfs),
            *("-append", f"{base.BOOT_ARGUMENTS} reboot=t loglevel=1 {qemu.clock_arguments()}"),
            *("-drive", f"id=root,file={system / 'root.disk'},format=raw,if=none,readonly=on"),
            *("-device", "virtio-blk-device,drive=root"),
            *("-drive", f"id=work,file={disk},format=raw,if=none,cache=unsafe"),
            *("-device", "virtio-blk-device,drive=work"),
        ]
        run_with_nudges(command, variables, time_limit(arguments))
        programs.run("Reading the results", ["debugfs", "-R", f"rdump /out {folder}", disk])
        RESULTS.mkdir(exist_ok=True)
        for result in folder.glob("out/*.json"):
            shutil.copy(result, RESULTS)
        status = folder / "out/status"
        return int(status.read_text()) if status.exists() else "The test host stopped early."


def main(arguments):
    if host.kvm_obstacle():
        return run_in_test_host(without_idle_files(arguments))
    fetched = CACHE / "release/firecracker"
    if not fetched.with_name("jailer").exists():
        release.fetch(fetched.parent).rename(fetched)
        release.jailer_location(fetched.parent).rename(fetched.with_name("jailer"))
    path = f"{fetched.parent}:{os.environ['PATH']}"
    return subprocess.call([sys.executable, *arguments], env=os.environ | {"PATH": path})


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
