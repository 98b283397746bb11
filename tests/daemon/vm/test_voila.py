"""Which of Voila's variables enter a guest."""

import pytest

from space_kernels.config.settings import Profile
from space_kernels.daemon.vm.kernel_setup import passed_environment

PLAIN = Profile("p", "P")
REQUEST = {"VOILA_PREHEAT": "False", "QUERY_STRING": "token=t", "HTTP_COOKIE": "c"}


@pytest.mark.parametrize("marker", [{}, {"VOILA_PREHEAT": "True"}])
def test_without_a_request_the_hosts_variables_of_those_names_stay_out(marker):
    assert passed_environment(PLAIN, {"SERVER_NAME": "db.internal"} | marker) == marker


@pytest.mark.parametrize(
    ("query", "seen"),
    [("a=%20+&a&tokens=1", "a=%20+&a&tokens=1"), ("token=t", ""), ("a=1&%74oken=t&b", "a=1&b")],
)
def test_a_query_is_as_it_was_but_for_jupyters_token(query, seen):
    client = REQUEST | {"QUERY_STRING": query, "VOILA_REQUEST_URL": f"http://h/?{query}"}

    assert passed_environment(PLAIN, client) == {
        "VOILA_PREHEAT": "False",
        "QUERY_STRING": seen,
        "VOILA_REQUEST_URL": "http://h/" + (seen and f"?{seen}"),
    }


def test_pass_env_lets_in_a_header_and_the_whole_query():
    profile = Profile("p", "P", pass_env=("QUERY_STRING", "HTTP_COOKIE"))

    assert passed_environment(profile, REQUEST) == REQUEST
