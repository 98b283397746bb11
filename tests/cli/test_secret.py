"""What `secret set` makes of its standard input."""

import codecs

import pytest
from click.testing import CliRunner

from space_kernels.cli.network import secret
from space_kernels.client.daemon import Client


@pytest.fixture
def sent(monkeypatch):
    sent = []
    monkeypatch.setattr(Client, "ask", lambda self, call: sent.append(bytes.fromhex(call.value)))
    return sent


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_however_it_was_saved(sent, encoding):
    CliRunner().invoke(secret, ["set", "KEY"], input="clé".encode(encoding))

    assert sent == ["clé".encode()]


@pytest.mark.parametrize("value", [b"cl\xe9", b"\xef\xbb"])
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_bytes_that_are_not_text_stay_as_they_are(sent, mark, value):
    CliRunner().invoke(secret, ["set", "KEY"], input=mark + value)

    assert sent == [value]


def test_broken_utf_16_is_refused(sent):
    done = CliRunner().invoke(secret, ["set", "KEY"], input="key".encode("utf-16") + b"\n")

    assert (sent, done.exception.fix) == ([], "Save it as UTF-8.")
