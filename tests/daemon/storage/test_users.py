"""Each user's own store, key and secrets."""

from pathlib import Path

import pytest
from hypothesis import given, strategies

from space_kernels import SpaceKernelsError
from space_kernels.base.paths import Paths
from space_kernels.config.settings import parse_config
from space_kernels.config.source import ConfigSource
from space_kernels.daemon.storage.user_storage import UserStorage
from space_kernels.snapshots.settings import S3
from space_kernels.snapshots.users import encode_user

USERS = (None, "ada", "../Bob")


def storages(home, settings=""):
    home.mkdir(exist_ok=True)
    (home / "config.toml").write_text(f"[snapshots]\n{settings}")
    paths = Paths.under(home)
    return [UserStorage(paths, ConfigSource(paths).current, tuple, user) for user in USERS]


def fill(storages):
    for each in storages:
        each.set_secret("OWN", str(each.user).encode())


def own_secrets(storages):
    return [each.secrets().get("OWN").decode() for each in storages]


def on_s3(s3):
    return f'store = "{s3}"\nendpoint = "{s3.endpoint}"\n'


@given(strategies.lists(strategies.none() | strategies.text("aA_-./61\u00e9"), unique=True))
def test_no_two_users_share_a_folder_or_leave_it(names):
    encoded = {encode_user(name).lower() for name in [*names, "x" * 300, "_system"]}

    assert len(encoded) == len(names) + 2
    assert all(each.replace("-", "_").isidentifier() or each[0].isdigit() for each in encoded)


def test_a_user_sees_their_own_secrets_and_then_the_admins(tmp_path):
    admin, ada, bob = storages(tmp_path)
    admin.set_secret("TOKEN", b"for all")
    ada.set_secret("TOKEN", b"mine")

    assert [each.secrets().get("TOKEN") for each in (ada, bob)] == [b"mine", b"for all"]
    assert bob.secrets().names() == []
    assert admin.store().sealer().chunk_id(b"") != ada.store().sealer().chunk_id(b"")


def test_a_lost_key_file_is_not_replaced_for_a_new_user(tmp_path):
    _, ada, bob = storages(tmp_path)
    fill([ada])
    (tmp_path / "snapshot.key").unlink()

    with pytest.raises(SpaceKernelsError, match="cannot be read"):
        fill([bob])
    assert not (tmp_path / "snapshot.key").exists()


@pytest.mark.parametrize(("key", "files"), [("", 1), ('key = "file:{user}.key"', 3)])
def test_a_rotation_covers_every_users_store(tmp_path, key, files):
    fill(everyone := storages(tmp_path, key))
    before = {path.read_text() for path in tmp_path.glob("*.key")}

    everyone[0].rotate_key(None)

    after = {path.read_text() for path in tmp_path.glob("*.key")}
    assert (len(after), before & after) == (files, set())
    assert own_secrets(everyone) == list(map(str, USERS))


def test_a_rotation_to_a_key_for_each_user_can_be_run_again(tmp_path):
    fill(everyone := storages(tmp_path))

    for _ in range(2):
        everyone[0].rotate_key("file:keys/{user}")

    assert own_secrets(storages(tmp_path, 'key = "file:keys/{user}"')) == list(map(str, USERS))


def test_on_s3_a_rotation_covers_users_that_this_host_has_never_seen(place, tmp_path):
    for name, digit in (("old", "1"), ("new", "2")):
        (tmp_path / name).write_text(digit * 64)
    store = on_s3(place()[1])
    fill(storages(tmp_path / "a", store + 'key = "file:../old"'))
    admin = storages(tmp_path / "b", store + 'key = "file:../old"')[0]

    with pytest.raises(SpaceKernelsError, match="would lock out the other hosts"):
        admin.rotate_key(None)
    admin.rotate_key("file:../new")

    for host in "ac":
        everyone = storages(tmp_path / host, store + 'key = "file:../new"')
        assert own_secrets(everyone) == list(map(str, USERS))


def test_a_second_host_does_not_make_up_a_key_of_its_own(place, tmp_path):
    store = on_s3(place()[1])
    fill(storages(tmp_path / "a", store)[1:2])

    for each in storages(tmp_path / "b", store):
        with pytest.raises(SpaceKernelsError, match=r"snapshot\.key cannot be read"):
            fill([each])


def test_a_bucket_reads_as_written():
    text = b'[snapshots]\nstore = " S3://b/x/y/ "\nendpoint = "http://s3:9000/"\nlease = "2 min"'

    assert parse_config(text, Path()).snapshots.s3 == S3("b", "x/y", "http://s3:9000", None, 120)


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ('store = "gs://b"', "s3://bucket/prefix"),
        ('store = "s3://b/../c"', "s3://bucket/prefix"),
        ('store = "s3://"', "s3://bucket/prefix"),
        ('store = "s3://b"\nendpoint = "s3.example.org"', "https://"),
        ('store = "s3://b"\nlease = "1s"', 'at least "5s"'),
        ('store = "b"\nendpoint = "http://s3"', "Remove it"),
    ],
)
def test_a_bad_bucket_setting_is_refused(settings, fix):
    with pytest.raises(SpaceKernelsError) as caught:
        parse_config(f"[snapshots]\n{settings}".encode(), Path())

    assert fix in caught.value.fix
