import subprocess
import sys

import pytest

from guest import trust

WHERE = "import certifi; print(certifi.where())"


@pytest.fixture
def python(tmp_path):
    trust.install(str(tmp_path / "root"), "", tmp_path)

    def run(code, **env):
        env = trust.with_variables(env, tmp_path)
        done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
        assert done.stderr == ""
        return done.stdout

    return run


def test_certifi_gives_the_guests_list_in_a_python_that_the_image_does_not_have(python):
    assert python(WHERE) == "/etc/ssl/certs/ca-certificates.crt\n"


def test_the_users_own_path_and_sitecustomize_still_count(python, tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "sitecustomize.py").write_text("print('mine')")
    code = "import sitecustomize, sys; print(sys.path[1], sitecustomize.__file__)"

    assert python(code, PYTHONPATH=str(own)) == f"mine\n{own} {own}/sitecustomize.py\n"


def test_the_users_java_options_come_last(python, tmp_path):
    options = trust.with_variables({"JAVA_TOOL_OPTIONS": "-Xmx1g"}, tmp_path)["JAVA_TOOL_OPTIONS"]

    assert options == f"-Djavax.net.ssl.trustStore={tmp_path}/cacerts -Xmx1g"


def test_a_guest_with_no_network_gets_no_variables(tmp_path):
    assert trust.with_variables({"A": "b"}, tmp_path) == {"A": "b"}
