"""Templates: snapshots of a booted VM with a warm kernel, named by a digest of their inputs."""

import asyncio
import hashlib
import json
import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from space_kernels.base import files
from space_kernels.base.paths import Paths
from space_kernels.base.programs import Progress
from space_kernels.base.threads import run_to_its_end
from space_kernels.config.settings import Config, Profile
from space_kernels.daemon.network import Networks
from space_kernels.daemon.templates.recipe import KERNEL_INFO, boot_and_save, code_digest, lay_out
from space_kernels.daemon.vm.kernel_setup import guest_key
from space_kernels.daemon.vm.sandbox import Sandbox
from space_kernels.daemon.vm.setting import new_setting, remove_vm_folder
from space_kernels.errors import SpaceKernelsError
from space_kernels.images.library import GuestKernel, Image, Library
from space_kernels.snapshots.pages import stamp
from space_kernels.vmm import base, host
from space_kernels.vmm.choice import Choice, choose_vmm, jails_for
from space_kernels.vmm.jail import Jails

log = logging.getLogger(__name__)


class Template(Protocol):
    @property
    def key(self) -> str: ...

    @property
    def folder(self) -> Path: ...

    @property
    def vmm(self) -> base.Vmm: ...

    @property
    def warning(self) -> str | None: ...

    @property
    def kernel(self) -> GuestKernel: ...

    @property
    def image(self) -> str: ...

    @property
    def profile(self) -> Profile: ...

    @property
    def network(self) -> bool: ...

    async def clone(self) -> Sandbox:
        """A new VM whose kernel is running, but is not yet individualised."""


class TemplateSource(Protocol):
    async def get(self, config: Config, profile: Profile, progress: Progress) -> Template: ...

    def forget_choice(self) -> None:
        """Choose the VMM afresh next time."""

    async def sweep(self, config: Config, in_use: Collection[str]) -> None:
        """Delete the templates that no profile and no VM needs."""


def template_key(profile: Profile, image_id: str, fingerprint: dict[str, str]) -> str:
    shape = (profile.vcpus, profile.memory, profile.disk)
    inputs = (code_digest(), image_id, fingerprint, shape, profile.preload, profile.env)
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class VmTemplate:
    folder: Path
    vms: Path
    networks: Networks
    vmm: base.Vmm
    shape: base.Shape
    kernel: GuestKernel
    image: str  # its id
    profile: Profile
    warning: str | None
    jails: Jails | None

    @property
    def key(self) -> str:
        return self.folder.name

    @property
    def network(self) -> bool:
        return self.shape.network

    async def clone(self) -> Sandbox:
        async with new_setting(self.vms, self.shape, self.networks, self.jails) as setting:
            for name in (*base.READ_ONLY_DISKS, base.MEMORY, base.STATE):
                (setting.folder / name).symlink_to(self.folder / name)
            disks = (self.folder / base.DISK, setting.folder / base.DISK)
            await run_to_its_end(lambda: files.copy_sparse(*disks))
            info = json.loads((self.folder / KERNEL_INFO).read_bytes())
            origin = stamp(self.folder / base.MEMORY)
            vm = await self.vmm.restore(setting)
            return Sandbox.cloned(vm, setting.namespace, guest_key(self.kernel), info, origin)


class VmTemplates:
    def __init__(self, paths: Paths, networks: Networks) -> None:
        self._paths, self._networks = paths, networks
        self._has_network = False
        self._library = Library(paths.images)
        self._choices: dict[tuple[str, Path | None], Choice] = {}
        self._builds: dict[str, asyncio.Task[None]] = {}
        self._choosing = asyncio.Lock()
        code_digest()  # now, so that it describes the code that is running

    async def _choose(self, config: Config, image: Image) -> Choice:
        async with self._choosing:
            if (settings := (config.vmm, config.firecracker)) not in self._choices:
                choice = await asyncio.to_thread(
                    choose_vmm, config, self._paths, image.folder, in_daemon=True
                )
                self._choices[settings] = choice
        return self._choices[settings]

    def forget_choice(self) -> None:
        self._choices.clear()

    async def get(self, config: Config, profile: Profile, progress: Progress) -> VmTemplate:
        image = self._library.get(profile.image)
        choice = await self._choose(config, image)
        host.require_memory(profile.memory, host.available_memory(), profile.name)
        obstacle = await self._networks.obstacle()
        if obstacle and config.needs_network(profile):
            raise SpaceKernelsError(
                f"The profile {profile.name!r} needs a network. {obstacle.cause}", obstacle.fix
            )
        self._has_network = not obstacle
        key = self._key(profile, image, choice.vmm)
        template = VmTemplate(
            self._paths.templates / key,
            self._paths.vms,
            self._networks,
            choice.vmm,
            base.Shape(profile.vcpus, profile.memory, self._has_network),
            image.manifest.kernel,
            image.id,
            profile,
            choice.warning,
            jails_for(config, self._paths, choice.vmm),
        )
        if not template.folder.exists():
            progress(f"Booting a VM to make the template for {profile.name!r}")
            if key not in self._builds:
                build = asyncio.create_task(self._build(template, image, profile))
                build.add_done_callback(lambda _: self._builds.pop(key))
                self._builds[key] = build
            # The build serves whoever asks next, even if this client gives up.
            await asyncio.shield(self._builds[key])
        return template

    async def _build(self, template: VmTemplate, image: Image, profile: Profile) -> None:
        root = self._paths.templates
        async with new_setting(
            root, template.shape, self._networks, template.jails, prefix="draft-"
        ) as setting:
            await asyncio.to_thread(lay_out, setting.folder, image, profile.disk)
            network = self._networks.guest_settings() if template.network else None
            await boot_and_save(await template.vmm.boot(setting), template.kernel, profile, network)
            if setting.namespace:
                setting.namespace.close()
            kept = {*base.READ_ONLY_DISKS, base.DISK, base.MEMORY, base.STATE, KERNEL_INFO}
            for path in setting.folder.iterdir():
                if path.name not in kept:
                    path.rmdir() if path.is_dir() else path.unlink()
            await asyncio.to_thread(files.publish_folder, setting.folder, template.folder)
        log.info("Built template %s for profile %s", template.key, profile.name)

    def _key(self, profile: Profile, image: Image, vmm: base.Vmm) -> str:
        authority = self._networks.authority.certificate_pem if self._has_network else ""
        machine = vmm.machine(base.Shape(profile.vcpus, profile.memory, self._has_network))
        facts = vmm.fingerprint | {"authority": authority, "machine": machine}
        return template_key(profile, image.id, facts)

    async def sweep(self, config: Config, in_use: Collection[str]) -> None:
        if not (choice := self._choices.get((config.vmm, config.firecracker))):
            return
        wanted = set(in_use)
        for profile in config.profiles.values():
            if image := self._library.find(profile.image):
                wanted.add(self._key(profile, image, choice.vmm))
        unwanted = [  # all renamed at once, so that no start finds one while it goes
            folder.rename(folder.with_name(f"draft-{folder.name}"))
            for folder in list(self._paths.templates.glob("*"))
            if folder.name not in wanted and not folder.name.startswith("draft-")
        ]
        await asyncio.gather(*map(remove_vm_folder, unwanted))
