"""Whatever is in a file that we read, the outcome is a value or an error that names a fix."""

import contextlib
import json
import math
import os
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import strategies as st

from space_kernels import SpaceKernelsError
from space_kernels.config.settings import parse_config
from space_kernels.daemon.link.offsets import AdoptedEndpoint
from space_kernels.daemon.storage import formats
from space_kernels.egress.rules import read_rule
from space_kernels.images.library import read_manifest
from space_kernels.relay.journal import Journal
from space_kernels.snapshots.manifest import snapshot_name
from tests.fuzz.inputs import NASTY, SCALARS, altered, damaged, each_replaced, fuzzed, values
from tests.snapshots.support import Rig, noise

REFUSED = contextlib.suppress(SpaceKernelsError)
RULE = {"host": "*.a.test", "ports": [80, "8000-8080"], "methods": ["GET"], "paths": ["/a"]}
CONFIG = {
    "vmm": "auto",
    "firecracker": "bin/firecracker",
    "profiles": {
        "p": {
            "display_name": "P",
            "vcpus": 1,
            "memory": "1GiB",
            "preload": ["a"],
            "keep": "1d",
            "env": {"A": "b"},
            "idle_suspend": "1m",
            "workspace_show": [".git"],
            "users": ["u"],
            "allow": ["a.test:443", RULE],
            "deny": ["10.0.0.0/8"],
            "may_allow": ["*"],
            "secrets": {
                "A_KEY": {"hosts": ["a.test"], "file": "key", "cache": "1m"},
                "B_KEY": {"hosts": ["a.test"], "command": "pass show"},
            },
        }
    },
    "network": {
        "hosts": {"db.test": "127.0.0.1"},
        "ca_file": "ca.pem",
        "proxy": "http://p.test:3128",
        "bandwidth": "1GiB",
        "unsafe_public_ranges": ["10.0.0.0/8"],
        "public_stand_ins": "30.0.0.0/16",
    },
    "snapshots": {
        "store": "s3://bucket/a",
        "endpoint": "http://s3.test",
        "lease": "60s",
        "credentials": "command:cat keys.json",
        "key": "file:key",
        "quota": "1GiB",
    },
    "system": {
        "hub": "http://hub.test/api",
        "socket": "/run/s",
        "monitor": "127.0.0.1:1",
        "audit_log": "log",
        "quota": {"kernels": 1},
        "users": {"u": {"memory": "1GiB"}},
    },
}
IMAGE = {
    "format": 1,
    "kernel": {"argv": ["R"], "language": "R", "env": {"A": "b"}},
    "sha256": {"vmlinux": "00"},
    "recipe": "",
}
MOMENT = (Path(__file__).parents[1] / "daemon/storage/format-1/moment").read_bytes()
RECORD = formats.encode(
    formats.Record("k", "", "f", 0, formats.decode(MOMENT, formats.SnapshotMeta).spec)
)
PACKED = values(SCALARS | st.none() | st.binary(max_size=9))


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def config_file(document):
    return "".join(f"{toml(key)} = {toml(value)}\n" for key, value in document.items()).encode()


def check_config(data):
    with REFUSED:
        for profile in parse_config(data, Path("/etc")).profiles.values():
            assert math.isfinite(profile.keep + profile.idle_suspend)
            msgspec.msgpack.encode(profile)  # as each snapshot will


def spoilt_pack(data):
    return damaged(data) | altered(msgspec.msgpack.decode(data), PACKED).map(msgspec.msgpack.encode)


def test_the_samples_are_valid_before_they_are_spoilt():
    assert parse_config(config_file(CONFIG), Path("/etc")).profile("p").vcpus == 1
    assert read_manifest(json.dumps(IMAGE).encode(), "It").kernel.language == "R"
    assert formats.decode(RECORD, formats.Record).id == "k"


@fuzzed(altered(CONFIG, values()).map(config_file) | damaged(config_file(CONFIG)))
def test_any_config_is_read_or_refused(data):
    check_config(data)


@pytest.mark.slow
@pytest.mark.parametrize("text", NASTY, ids=lambda text: ascii(text[-12:]))
def test_awkward_text_is_read_or_refused_under_every_key_of_the_config(text):
    for section, settings in CONFIG.items():
        for document in each_replaced({section: settings}, text):
            check_config(config_file(document))


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("profiles.p.memory", "9" * 400 + "g"),
        ("profiles.p.disk", "9" * 30 + "g"),
        ("profiles.p.keep", "9" * 400 + "s"),
        ("firecracker", "~nobody-here/x"),
    ],
    ids=["endless size", "huge size", "endless time", "no such user"],
)
def test_a_setting_that_cannot_be_used_is_refused_by_name(key, text):
    with pytest.raises(SpaceKernelsError, match=f"{key} cannot be"):
        parse_config(f'{key} = "{text}"'.encode(), Path("/etc"))


@pytest.mark.parametrize(
    "value", ["[" * 5000, "9" * 5000, "0x" + "f" * 5000], ids=["deep", "long", "hex"]
)
def test_toml_that_python_cannot_hold_is_refused(value):
    with pytest.raises(SpaceKernelsError):
        parse_config(f"vmm = {value}".encode(), Path("/etc"))


@fuzzed(altered(RULE, values()) | damaged(b"a.test:80,90-99 methods=GET paths=/a").map(os.fsdecode))
def test_any_rule_is_refused_or_reads_back_the_same(written):
    try:
        rule = read_rule(written, "rule")
    except SpaceKernelsError:
        return
    assert read_rule(str(rule), "rule") == rule


@fuzzed(
    altered(IMAGE, values()).map(json.dumps).map(str.encode) | damaged(json.dumps(IMAGE).encode())
)
def test_any_image_manifest_is_read_or_refused(data):
    with REFUSED:
        assert read_manifest(data, "It").format == 1


@pytest.mark.parametrize(
    "data", [b'{"a":' + b"[" * 5000, b'{"format":1,"recipe":"\xff"}'], ids=["deep", "not UTF-8"]
)
def test_an_image_manifest_that_breaks_the_decoder_is_called_damaged(data):
    with pytest.raises(SpaceKernelsError, match="damaged"):
        read_manifest(data, "It")


@pytest.mark.parametrize(
    "data", [b"", MOMENT[:-1], b"\x92\1" + b"\x91" * 5000], ids=["empty", "cut", "deep"]
)
def test_a_damaged_record_is_called_damaged(data):
    with pytest.raises(SpaceKernelsError, match="damaged"):
        formats.decode(data, formats.SnapshotMeta)


@fuzzed(spoilt_pack(MOMENT), spoilt_pack(RECORD))
def test_any_stored_record_is_read_or_refused(moment, record):
    for data, kind in ((moment, formats.SnapshotMeta), (record, formats.Record)):
        with REFUSED:
            assert isinstance(formats.decode(data, kind), kind)


def uses_of_a_spoilt_manifest(home, spoil):
    """Only a holder of the key could seal such a manifest, so anything else is refused sooner."""
    rig = Rig(home)
    name = snapshot_name((saved := rig.whole(noise(9000), meta=b"meta")).id)
    sealer, file = rig.store.sealer(), rig.folder / name
    file.write_bytes(sealer.seal(name, spoil(sealer.open(name, file.read_bytes(), 2**20))))
    return (
        lambda: rig.store.meta(saved.id),
        lambda: rig.store.restore(saved.id, "memory", home / "restored"),
        rig.store.collect,
    )


@fuzzed(st.data())
def test_any_snapshot_manifest_restores_its_file_or_is_refused(data):
    with tempfile.TemporaryDirectory() as home:
        for use in uses_of_a_spoilt_manifest(Path(home), lambda it: data.draw(spoilt_pack(it))):
            with REFUSED:
                use()


@pytest.mark.parametrize(
    "change",
    [{"size": -1}, {"size": 2**63 - 1}, {"pieces": [[bytes(16), 1, b"cut"]]}],
    ids=["negative size", "huge size", "cut run"],
)
def test_a_manifest_with_an_impossible_layout_is_called_damaged(tmp_path, change):
    def spoil(manifest):
        document = msgspec.msgpack.decode(manifest)
        document["files"]["memory"] |= change
        return msgspec.msgpack.encode(document)

    for use in uses_of_a_spoilt_manifest(tmp_path, spoil):
        with pytest.raises(SpaceKernelsError, match=r"manifest .* is damaged"):
            use()


JOURNAL = b'["a",3,["Yw=="],"eyJtc2dfaWQiOiJhIn0="]\n"b"\n'


@fuzzed(damaged(JOURNAL), damaged(b"\1".ljust(161, b"\0")))
def test_a_damaged_journal_or_marks_file_does_not_stop_the_next_daemon(journal, marks):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "marks").write_bytes(marks)
        Path(folder, "journal").write_bytes(journal + b"\n" + JOURNAL)

        AdoptedEndpoint(Path(folder)).greet()
        with contextlib.closing(Journal(Path(folder, "journal"))) as requests:
            assert "a" in requests.requests
