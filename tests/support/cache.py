"""What test runs share: the images, and each lane's templates."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from space_kernels.base import files
from space_kernels.images.build import build_image, default_recipe
from space_kernels.images.library import Library

REPOSITORY = Path(__file__).parents[2]
CACHE = REPOSITORY / ".cache"
RESULTS = CACHE / "results"
LIBRARY = Library(CACHE / "data/images")
SHELL_IMAGE = [
    *("image", "build", "shell", "--minimal", "--apt", "jq", "--kernel", "bash"),
    *("--requirements", Path(__file__).with_name("shell-image.txt")),
    *("--run", "python -m bash_kernel.install --sys-prefix"),
]


def build_images():
    recipe, default = default_recipe(), LIBRARY.find("default")
    if not default or default.manifest.recipe != recipe.digest:
        print("Building the default image", file=sys.stderr)
        build_image(LIBRARY, "default", recipe, lambda line: None, recorded_as=recipe.digest)
    if not LIBRARY.find("shell"):
        env = os.environ | {"SPACE_KERNELS_HOME": str(CACHE)}
        subprocess.run([sys.executable, "-m", "space_kernels", *SHELL_IMAGE], env=env, check=True)


def link_images(images):
    """Put the images into another library, without copying them."""
    build_images()
    shutil.rmtree(images, ignore_errors=True)
    shutil.copytree(CACHE / "data/images", images, symlinks=True, copy_function=_link_or_copy)


def _link_or_copy(source, target):
    if Path(source).name != "lock":
        files.link_or_copy(Path(source), Path(target))


if __name__ == "__main__":
    build_images()
