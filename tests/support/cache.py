"""What test runs share: the default image, and each lane's templates."""

import os
import shutil
import sys
from pathlib import Path

from space_kernels.images.build import build_image, default_recipe
from space_kernels.images.library import Library

REPOSITORY = Path(__file__).parents[2]
CACHE = REPOSITORY / ".cache"
RESULTS = CACHE / "results"


def default_image():
    library, recipe = Library(CACHE / "images"), default_recipe()
    image = library.find("default")
    if image and image.manifest.recipe == recipe.digest:
        return image
    print("Building the default image", file=sys.stderr)
    return build_image(library, "default", recipe, lambda line: None, recorded_as=recipe.digest)


def link_default_image(images):
    """Put the default image into another library, without copying it."""
    image = default_image()
    if not (images / image.id).exists():
        shutil.rmtree(images, ignore_errors=True)
        shutil.copytree(image.folder, images / image.id, copy_function=os.link)
        (images / "names").mkdir()
        (images / "names/default").symlink_to(f"../{image.id}")


if __name__ == "__main__":
    default_image()
