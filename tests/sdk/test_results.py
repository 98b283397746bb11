"""What a cell's messages become. No kernel runs here."""

import math

import nbformat
import pytest
from hypothesis import given
from hypothesis import strategies as st

from space_kernels.sdk.results import Outputs, Result, error_of


def stream(text, name="stdout"):
    return "stream", {"name": name, "text": text}


def display(text, display_id=None, kind="display_data"):
    return kind, {"data": {"text/plain": text}, "transient": {"display_id": display_id}}


def update(text, display_id):
    return display(text, display_id, "update_display_data")


def clear(wait=False):
    return "clear_output", {"wait": wait}


def error(text):
    return "error", {"ename": "E", "evalue": text, "traceback": [f"\x1b[31mE\x1b[0m: {text}"]}


def result_of(*messages, cap=math.inf):
    outputs = Outputs(cap)
    for message in messages:
        outputs.add(*message)
    return Result(outputs.finished(), None, outputs.truncated, 1)


@pytest.mark.parametrize(
    ("messages", "text", "count"),
    [
        ([stream("a"), stream("b\n"), stream("c", "stderr"), stream("d")], "ab\ncd", 3),
        ([stream("a"), clear(), stream("b")], "b", 1),
        ([stream("a"), clear(wait=True)], "a", 1),
        ([stream("a"), clear(wait=True), stream("b"), stream("c")], "bc", 1),
        ([display("a", "1"), display("b"), update("c", "1")], "c\nb", 2),
        ([display("a", "1"), display("b", "1")], "b\nb", 2),
        ([display("a", "1"), clear(), update("b", "1"), update("c", "2")], "", 0),
        ([stream("a\n"), error("bad")], "a\nE: bad", 2),
    ],
)
def test_outputs_are_what_a_notebook_would_show_and_can_be_saved(messages, text, count):
    result = result_of(*messages)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=result.outputs)])

    assert (result.text, len(result.outputs), result.truncated) == (text, count, False)
    assert nbformat.reads(nbformat.writes(notebook), 4).cells[0].outputs == result.outputs


@pytest.mark.parametrize(
    ("messages", "text", "truncated"),
    [
        ([stream("a" * 100)], "a" * 100, False),
        ([stream("a" * 60), stream("b" * 60), stream("c")], "a" * 60 + "b" * 40, True),
        ([display("a" * 200), stream("b")], "b", True),
        ([display("a", "1"), update("b" * 200, "1")], "a", True),
        ([display("a", "1"), *[update("b", "1")] * 50], "b", False),
        ([stream("a" * 200), clear(), stream("b")], "b", False),
        ([stream("a" * 200), error("bad")], "a" * 100 + "E: bad", True),
    ],
)
def test_the_cap_keeps_the_beginning_and_the_error(messages, text, truncated):
    result = result_of(*messages, cap=100)

    assert (result.text, result.truncated) == (text, truncated)


def test_neither_huge_errors_nor_tiny_outputs_get_round_the_cap():
    huge = error("x" * 10**6)

    assert len(result_of(huge, huge, cap=100).text) < 21_000
    assert len(str(error_of({"status": "error", **huge[1]}))) < 21_000
    assert len(result_of(*[stream("a"), stream("b", "stderr")] * 50_001).outputs) == 100_000


KEYS = "name text data metadata transient display_id wait ename evalue traceback text/plain status"
values = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner)
    ),
    max_leaves=6,
)
KINDS = "stream display_data update_display_data execute_result error clear_output other"
contents = st.dictionaries(st.sampled_from(KEYS.split()), values)


@given(st.lists(st.tuples(st.sampled_from(KINDS.split()), contents), max_size=4))
def test_a_malformed_message_costs_only_itself(messages):
    assert result_of(*messages, stream("end")).text.endswith("end")
    assert all(error_of(content) for _, content in messages)
