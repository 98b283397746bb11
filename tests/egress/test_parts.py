"""The authority, the resolver, the log and the limits, each without a network."""

import asyncio
import gzip
from unittest import mock

import dns.message
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from space_kernels.egress import resolver, streams
from space_kernels.egress.authority import Authority
from space_kernels.egress.decisions import Decisions, Refusal
from space_kernels.egress.messages import Decoder
from space_kernels.errors import SpaceKernelsError


def test_the_authority_is_made_once_and_only_its_owner_can_read_its_key(tmp_path):
    first = Authority(tmp_path)

    assert Authority(tmp_path).certificate_pem == first.certificate_pem
    assert "PRIVATE" not in first.certificate_pem
    assert (tmp_path / "authority.pem").stat().st_mode & 0o777 == 0o600
    assert first.context("a.test") is first.context("a.test")


def test_a_damaged_authority_says_what_to_do(tmp_path):
    (tmp_path / "authority.pem").write_text("half a key")

    with pytest.raises(SpaceKernelsError, match="delete it"):
        Authority(tmp_path)


def test_a_flood_of_names_is_bounded_and_spares_those_in_use():
    stand_ins = resolver.StandIns()
    kept = stand_ins.address_of("kept.test")
    for number in range(5000):
        assert stand_ins.address_of(f"n{number}.test") != kept
        assert stand_ins.name_at(kept) == "kept.test"

    assert len(stand_ins.state()) < 100_000


@pytest.mark.parametrize("state", [b"{", b"[]", b'{"format": 2, "names": {}}'])
def test_unreadable_state_is_refused(state):
    with pytest.raises(SpaceKernelsError, match="network state"):
        resolver.StandIns(state)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.integers(0, 24), st.binary(max_size=8))
def test_no_damaged_query_breaks_the_resolver(position, damage):
    query = dns.message.make_query("a.test", "A", id=1).to_wire()
    query = query[:position] + damage + query[position + len(damage) :]

    address_of = mock.AsyncMock(return_value=resolver.STAND_INS[1])
    reply = asyncio.run(resolver.answer(query, lambda name: True, address_of))

    assert reply is None or reply[:2] == query[:2]


def test_notices_are_inert_and_few_and_the_log_is_bounded():
    notices = []
    decisions = Decisions(lambda decision: notices.append(decision.what))
    with mock.patch("time.monotonic", return_value=0):
        for number in range(3000):
            decisions.refused(f"/{number // 2}\n\x1b[2J$(x)`y`';" + "z" * 999, Refusal("no"))

    assert len(notices) == len(set(notices)) == 5
    assert notices[0].startswith("/0%0A%1B[2J%24%28x%29%60y%60%27%3Bzzz")
    assert len(decisions.log) == 2000
    assert all(str(line).isprintable() and len(str(line)) < 400 for line in decisions.log)


def test_a_compression_bomb_is_opened_in_small_pieces():
    sizes = [len(piece) for piece in Decoder([b"gzip"]).feed(gzip.compress(bytes(2**23)) * 2)]

    assert (sum(sizes), max(sizes)) == (2**24, streams.CHUNK)


def test_the_throttle_allows_a_short_burst_and_then_holds_the_rate():
    async def take_all():
        throttle = streams.Throttle(1000)
        for _ in range(3):
            await throttle.take(250)

    with (
        mock.patch.object(streams, "time", mock.Mock(monotonic=lambda: 100)),
        mock.patch("asyncio.sleep") as sleep,
    ):
        asyncio.run(take_all())

    assert [call.args[0] for call in sleep.call_args_list] == [0, 0.25, 0.5]


def test_a_busy_kernel_gets_one_step_for_each_turn_of_the_loop():
    async def steps_in_ten_turns():
        throttle, steps = streams.Throttle(1e12), []

        async def connection():
            while True:
                await throttle.take(1)
                steps.append(1)

        async def bystander():
            for _ in range(10):
                await asyncio.sleep(0)

        await streams.race(bystander(), *(connection() for _ in range(100)))
        return len(steps)

    assert 0 < asyncio.run(steps_in_ten_turns()) <= 12
