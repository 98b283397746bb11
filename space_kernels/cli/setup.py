"""`setup`: brings the VMM, images, templates and kernelspecs in line with the config."""

import os

import click

from space_kernels.base import programs
from space_kernels.base.paths import Paths
from space_kernels.base.revision import revision
from space_kernels.cli.terminal import say, step, warn
from space_kernels.client.daemon import Client
from space_kernels.config import kernelspecs
from space_kernels.config.settings import Config, load_config
from space_kernels.errors import SpaceKernelsError
from space_kernels.images.build import build_image, default_recipe
from space_kernels.images.library import Library
from space_kernels.netns.namespaces import host_obstacle
from space_kernels.protocol import calls
from space_kernels.vmm import host, release
from space_kernels.vmm.choice import (
    check_jail,
    choose_vmm,
    find_firecracker,
    is_pinned,
    open_firecracker,
    open_qemu,
    require_fallback,
)

_REPLACE = "Run `space-kernels daemon stop` when its kernels can be suspended, and then setup."


@click.command()
def setup() -> None:
    """Prepare the VMM, images, templates and kernelspecs. Quick when nothing changed."""
    paths = Paths.from_environment()
    client = Client(paths)
    if client.shared:  # all else is the admin's
        kernelspecs.install(specs := client.ask(calls.Kernelspecs()))
        say(f"Ready on the system daemon: {', '.join(f'space-{name}' for name in specs)}")
        return
    config = load_config(paths.config_file)
    programs.require("mke2fs")
    _provide_vmm(config, paths)

    library, recipe = Library(paths.images), default_recipe()
    default = library.find("default")
    wanted = any(profile.image == "default" for profile in config.profiles.values())
    # An image with no recipe was made or imported by the user, and is theirs to replace.
    if wanted and (not default or default.manifest.recipe not in ("", recipe.digest)):
        with step("Building the default image (a few minutes, once)") as progress:
            build_image(library, "default", recipe, progress, recorded_as=recipe.digest)
    images = {name: library.get(profile.image) for name, profile in config.profiles.items()}

    choice = choose_vmm(config, paths, images["python"].folder, retry=True)
    if choice.warning:
        warn(choice.warning)

    if paths.system:
        say("Ready. The daemon warms each profile when it starts, or when that is first used.")
        return
    _retire_outdated_daemon(client)
    no_network, ready = host_obstacle(), []
    for name, profile in config.profiles.items():
        if no_network and config.needs_network(profile):
            warn(f"The profile {name!r} cannot start here. {no_network}")
            continue
        with step(f"Warming the profile {name!r}") as progress:
            client.ask(calls.Prepare(name, recheck_host=True), progress)
        ready.append(name)

    # The daemon may have been started with other rights, and its word is the one that counts.
    pools, chosen = client.ask(calls.Status()).pools, choice.vmm.fingerprint["VMM"]
    vmm = next((pools[name].vmm for name in ready if name in pools), "") or chosen
    if vmm != chosen:
        warn(f"The daemon runs {vmm}, and a new one would run {chosen}. {_REPLACE}")
    emulated = vmm.startswith("QEMU")
    kernelspecs.install(
        {
            name: kernelspecs.kernelspec(
                profile, images[name].manifest.kernel.language, emulated=emulated
            )
            for name, profile in config.profiles.items()
        }
    )
    names = ", ".join(f"space-{name}" for name in ready) or "no profile"
    say(f"Ready on {vmm}{' (emulated)' * emulated}: {names}")


def _provide_vmm(config: Config, paths: Paths) -> None:
    """Done before the image is built, so that a missing program is reported at once."""
    obstacle = host.kvm_obstacle()
    if obstacle:
        require_fallback(config, paths, obstacle)
    if obstacle or config.vmm == "qemu":
        open_qemu()
        return
    program = find_firecracker(config, paths)
    is_ours = program == release.location(paths.programs)
    lacks_jailer = paths.system and not release.jailer_location(paths.programs).exists()
    is_stray = program and not (config.firecracker or is_pinned(program))
    if not program or is_stray or (is_ours and lacks_jailer):
        try:
            with step(f"Fetching Firecracker {release.VERSION}"):
                program = release.fetch(paths.programs)
        except SpaceKernelsError as error:
            if not (program and is_stray):
                raise
            warn(f"{program} will do instead. {error.cause}")
    open_firecracker(program)
    if paths.system:
        check_jail(config, paths, program)


def _retire_outdated_daemon(client: Client) -> None:
    if not client.is_running():
        return
    if (status := client.ask(calls.Status())).revision != revision():
        cause = "The daemon runs another release."
    elif set(os.getgroups()) - set(status.groups or ()):
        cause = "The daemon was started before you joined one of your groups."
    else:
        return
    if status.kernels:
        warn(f"{cause} {_REPLACE}")
    else:
        client.stop_daemon()
