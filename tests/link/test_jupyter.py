import pytest

from space_kernels.link.jupyter import DELIMITER, Message, compose, too_large_notice


@pytest.mark.parametrize(
    "parts",
    [
        [],
        [b"no delimiter"],
        [DELIMITER, b"", b"{}", b"{}"],
        [DELIMITER, b"", b"[]", b"{}", b"{}", b"{}"],
        [DELIMITER, b"", b"\xff", b"{}", b"{}", b"{}"],
        [DELIMITER, b"", b"[" * 60000, b"{}", b"{}", b"{}"],
        [DELIMITER, b"", b'{"a": "%s"}' % bytes(b"x" * 70000), b"{}", b"{}", b"{}"],
    ],
    ids=range(7),
)
def test_what_is_not_a_message_is_a_value_error(parts):
    with pytest.raises(ValueError):
        Message.from_wire(parts)


@pytest.mark.parametrize(("kind", "becomes"), [("display_data", "stream"), ("execute_reply",) * 2])
def test_a_message_too_large_to_carry_becomes_a_notice_to_the_same_request(kind, becomes):
    notice = too_large_notice(compose(kind, {}, "session", {"msg_id": "cell"}, [b"client"]))

    assert (notice.type, notice.parent_id) == (becomes, "cell")
    assert "256 MiB" in str(notice.content)
