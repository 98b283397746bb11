import contextlib
from dataclasses import replace

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.config.settings import Profile
from space_kernels.daemon.templates.templates import template_key
from space_kernels.images.library import FILES, Library
from tests.support.host import SMALL

PROFILE = Profile("a", "A")


def key(image="image", vmm="QEMU 7.2", **changes):
    return template_key(replace(PROFILE, **changes), image, {"VMM": vmm})


@pytest.mark.parametrize(
    "change",
    [
        {"image": "other"},
        {"vmm": "QEMU 10.0"},
        {"vcpus": 3},
        {"memory": 1},
        {"disk": 1},
        {"preload": ()},
        {"env": {"A": "b"}},
    ],
    ids=str,
)
def test_a_changed_input_means_a_new_template(change):
    assert key(**change) != key()


def test_profiles_that_differ_only_after_the_restore_share_a_template():
    assert key(name="b", display_name="B", pool=9, pass_env=("TZ",)) == key()


@pytest.mark.vm
@pytest.mark.slow("firecracker")
def test_a_failed_boot_shows_the_end_of_the_console_and_leaves_nothing(host, start):
    library = Library(host.paths.images)
    good = library.get("default")
    with library.draft("damaged") as draft:
        for name in set(FILES) - {"root.disk"}:
            (draft / name).hardlink_to(good.folder / name)
        (draft / "root.disk").write_bytes(bytes(2**20))
        library.publish("damaged", draft, good.manifest.kernel)

    with contextlib.ExitStack() as stack:
        stack.callback(library.remove, "damaged")
        stack.enter_context(host.also(f'[profiles.damaged]\nimage = "damaged"\n{SMALL}'))
        with pytest.raises(SpaceKernelsError, match="did not boot") as caught:
            start("damaged")

    assert "Invalid argument: '/mnt/image'" in caught.value.detail
    assert host.leftovers() == []


@pytest.mark.vm
def test_a_profile_larger_than_the_host_is_refused_by_name(host, start):
    with (
        host.also('[profiles.huge]\nmemory = "900 TB"\n'),
        pytest.raises(SpaceKernelsError) as caught,
    ):
        start("huge")

    assert "lower profiles.huge.memory" in caught.value.fix
