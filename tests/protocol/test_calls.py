"""Clients and the daemon agree on each call."""

from typing import get_type_hints

import pytest

from space_kernels.daemon.api.handlers import Handlers
from space_kernels.protocol import calls

CALLS = [
    each
    for each in vars(calls).values()
    if isinstance(each, type) and issubclass(each, calls.Call) and not each.__parameters__
]


@pytest.mark.parametrize("call", CALLS, ids=calls.name_of)
def test_a_call_has_a_handler_that_takes_it_and_gives_its_result(call):
    hints = get_type_hints(getattr(Handlers, f"_call_{calls.name_of(call)}"))

    assert hints == {"call": call, "return": calls.result_of(call)}


def test_each_handler_has_a_call():
    handled = {name.removeprefix("_call_") for name in dir(Handlers) if name.startswith("_call_")}

    assert handled == set(map(calls.name_of, CALLS))
