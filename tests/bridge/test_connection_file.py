"""What a client's connection file may hold."""

import json

import pytest

from space_kernels import BadInput
from space_kernels.bridge.connection_file import CHANNELS, read_connection

GOOD = {f"{name}_port": port for port, name in enumerate(CHANNELS, 9000)} | {"key": "k"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_however_it_was_saved(tmp_path, encoding):
    text = json.dumps(GOOD | {"hb_port": "9004", "kernel_name": "é"}, indent=1)
    (tmp_path / "k.json").write_text(text, encoding, newline="\r\n")

    connection = read_connection(tmp_path / "k.json")

    assert [*map(connection.port, CHANNELS), connection.key] == [*range(9000, 9005), "k"]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"key": ""}, r"\$\.key"),
        ({"shell_port": 0}, "shell_port"),
        ({"transport": "udp"}, "udp"),
        ({"signature_scheme": "hmac-md5"}, "hmac-md5"),
        ({"curve_secretkey": "x"}, "CurveZMQ"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, change, named):
    (tmp_path / "k.json").write_text(json.dumps(GOOD | change))

    with pytest.raises(BadInput, match=named):
        read_connection(tmp_path / "k.json")
