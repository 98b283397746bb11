import base64
import shlex
import sys

import pytest

from space_kernels.errors import SpaceKernelsError
from space_kernels.snapshots import keys
from space_kernels.snapshots.retention import Policy
from tests.snapshots.support import Rig, noise

OLD, NEW = noise(32, 1), noise(32, 2)


@pytest.mark.parametrize(
    ("material", "parsed"),
    [
        (OLD, [OLD]),
        (OLD.hex().upper().encode() + b"\r\n", [OLD]),
        (base64.b64encode(NEW) + b"\n" + OLD.hex().encode(), [NEW, OLD]),
        (b"", None),
        (OLD.hex()[:32].encode(), None),
        (b"Please sign in before you go on.", None),
        (b"Your key is:\n" + OLD.hex().encode(), None),
    ],
)
def test_only_a_full_key_is_taken_for_one(material, parsed):
    assert keys.parse_keys(material) == parsed


@pytest.mark.parametrize("spec", ["", "key", "file:", "vault:/", "command: ", "command:'a", "s3:k"])
def test_a_misspelt_key_setting_is_refused(spec, tmp_path):
    with pytest.raises(SpaceKernelsError, match="file:PATH"):
        keys.open_key(spec, tmp_path)


def test_a_generated_key_is_private_and_never_overwritten(tmp_path):
    path = tmp_path / "keys" / "snapshot.key"
    keys.generate_key_file(path)
    first = path.read_bytes()

    with pytest.raises(SpaceKernelsError, match="already exists"):
        keys.generate_key_file(path)

    assert path.read_bytes() == first
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("replacement", "message"),
    [(None, "cannot be read"), (NEW, "does not open"), (b"short", "256-bit")],
)
def test_a_withdrawn_or_wrong_key_stops_an_open_store_and_destroys_nothing(
    rig, replacement, message
):
    saved = rig.whole(b"data")
    path, before = rig.home / "key", rig.contents()
    path.rename(rig.home / "aside")
    if replacement:
        path.write_bytes(replacement)

    for call in (
        lambda: rig.read(saved),
        lambda: rig.store.meta(saved.id),
        lambda: rig.whole(b"more"),
        lambda: rig.store.prune(Policy(keep=1), now=2, protected=()),
        rig.store.collect,
        rig.store.rotate,
    ):
        with pytest.raises(SpaceKernelsError, match=message):
            call()

    assert not rig.store.is_new()
    assert path.exists() == bool(replacement)
    assert rig.contents() == before
    (rig.home / "aside").rename(path)
    assert rig.read(saved) == b"data"


def test_rotating_a_key_file_retires_the_old_key_and_rewrites_only_the_keyring(rig):
    saved = rig.whole(b"data")
    (rig.home / "old").write_bytes((rig.home / "key").read_bytes())
    before = rig.contents()

    rig.store.rotate()

    assert [path.name for path, _ in rig.contents().items() - before.items()] == ["keyring.json"]
    assert rig.read(saved) == b"data"
    with pytest.raises(SpaceKernelsError, match="does not open"):
        Rig(rig.home, "file:old").read(saved)


def test_rotating_a_linked_key_file_replaces_the_file_behind_the_link(rig):
    saved = rig.whole(b"data")
    (rig.home / "key").symlink_to((rig.home / "key").rename(rig.home / "real"))

    rig.store.rotate()

    assert Rig(rig.home, "file:real").read(saved) == b"data"


def test_a_command_key_rotates_to_the_first_line_that_it_prints(tmp_path):
    secret = tmp_path / "my secret"
    secret.write_text(OLD.hex())
    rig = Rig(tmp_path, "command:cat 'my secret'")
    saved = rig.whole(b"data")
    with pytest.raises(SpaceKernelsError, match="print the new key and then the old"):
        rig.store.rotate()

    secret.write_text(f"{NEW.hex()}\n{OLD.hex()}\n")
    assert rig.read(saved) == b"data"
    rig.store.rotate()

    secret.write_text(NEW.hex())
    assert rig.read(saved) == b"data"
    secret.write_text(OLD.hex())
    with pytest.raises(SpaceKernelsError, match="does not open"):
        rig.read(saved)


def test_a_store_moves_from_one_kind_of_key_to_another(rig):
    saved = rig.whole(b"data")

    rig.store.rotate(keys.open_key(f"command:echo {NEW.hex()}", rig.home))

    assert rig.read(saved) == b"data"
    with pytest.raises(SpaceKernelsError, match="does not open"):
        Rig(rig.home).read(saved)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("./absent", "did not start"),
        (f"sh -c 'echo {NEW.hex()}; echo locked >&2; exit 3'", r"(?s)status 3.*locked"),
        ("echo hello", "256-bit"),
        (
            f"{shlex.quote(sys.executable)} -c 'import os; print(os.urandom(32).hex())'",
            "same key every time",
        ),
    ],
)
def test_a_store_is_not_moved_to_a_command_that_does_not_work(rig, command, message):
    saved = rig.whole(b"data")

    with pytest.raises(SpaceKernelsError, match=message) as refusal:
        rig.store.rotate(keys.open_key(f"command:{command}", rig.home))

    assert NEW.hex() not in str(refusal.value)
    assert rig.read(saved) == b"data"


def test_a_command_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(keys, "_COMMAND_SECONDS", 0.05)

    with pytest.raises(SpaceKernelsError, match="did not end"):
        Rig(tmp_path, "command:tail -f /dev/null").whole(b"data")
