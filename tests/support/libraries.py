"""Real libraries for a guest, in a host folder. An image of their own would cost another template.

    with host.also(f"[profiles.mine]\\n{SMALL}{libraries.mounts()}"):
        start("mine").run(f"{libraries.ON_PATH}; import boto3")

The KVM test host has them only when it runs slow tests, so mark their users `slow("firecracker")`.
"""

import hashlib
import shutil
import subprocess
import sys
from pathlib import Path

from space_kernels.base import files, programs
from space_kernels.images import host_settings, unpacked
from tests.support.cache import CACHE, LIBRARY, build_images

FOLDER = CACHE / "libraries"
SITE = FOLDER / "site"
ON_PATH = f"import sys; sys.path.append({str(SITE)!r})"  # last, as the image's own load faster
_REQUIREMENTS = Path(__file__).with_name("libraries.txt")
_PYTHON = ("usr/bin/python3*", "usr/lib/python3*", "usr/lib/x86_64-linux-gnu")


def install():
    build_images()
    image = LIBRARY.find("default").folder
    stamp = FOLDER / hashlib.sha256(image.name.encode() + _REQUIREMENTS.read_bytes()).hexdigest()
    with files.locked(CACHE / "libraries.lock"):
        if not stamp.exists():
            print("Installing the guests' libraries", file=sys.stderr)
            shutil.rmtree(FOLDER, ignore_errors=True)
            unpack = ["unsquashfs", "-no-xattrs", "-d", FOLDER, image / "root.disk", *_PYTHON]
            programs.run("Unpacking the image's Python", unpack)
            pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--no-compile"]
            pip += ["--only-binary=:all:", f"--python-version={host_settings.PYTHON}"]
            subprocess.run([*pip, "--target", SITE, "--requirement", _REQUIREMENTS], check=True)
            for tests in SITE.glob("*/**/tests"):
                shutil.rmtree(tests, ignore_errors=True)
            unpacked.compile_bytecode(FOLDER, SITE.name)
            stamp.touch()
        # For each client, botocore looks into the folder of every service, through the mount.
        for service in (SITE / "botocore/data").glob("*/"):
            if service.name not in ("s3", "sts"):
                shutil.rmtree(service)
    return FOLDER


def mounts():
    """The line of a profile that shows them."""
    install()
    return f'mounts = ["{SITE}"]\n'


def on_host(code, cwd):
    """What `code` prints when the same libraries run it outside any VM."""
    command = [*unpacked._python(install()), "-c", f"{ON_PATH}\n{code}"]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env={"HOME": str(cwd)})
    assert done.returncode == 0, done.stderr
    return done.stdout


if __name__ == "__main__":
    install()
