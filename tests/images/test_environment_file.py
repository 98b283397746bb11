import pytest

from space_kernels import SpaceKernelsError
from space_kernels.images.environment_file import Environment, read_environment

WRITTEN = """\
# Für die Auswertung
name: 2024
channels: [conda-forge, ./local, "https://m.test/t/${CHANNEL_TOKEN}/ours"]
dependencies:
- python=3.10  # not 3.1
- conda-forge::numpy >=1.26,<3
- zlib=1.3.1=hb9d3cd8_2
- sel(linux): patchelf
- sel(win): pywin32
-
- pip:
  - --pre
  - -r file:requirements.txt
  - "a; python_version < '4'"
- pip:
variables:
  LEVEL: 3.10
  DEBUG: no
  CITY: Zürich
  EMPTY:
prefix: C:\\Users\\me\\envs\\2024
"""


def read(tmp_path, text, **saved_as):
    (tmp_path / "environment.yml").write_text(text, **saved_as)
    warnings = []
    return read_environment(tmp_path / "environment.yml", warnings.append), warnings


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_as_it_was_typed(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setenv("CHANNEL_TOKEN", "made-up")

    environment, warnings = read(tmp_path, WRITTEN, encoding=encoding, newline=newline)

    assert environment == Environment(
        ("python=3.10", "conda-forge::numpy >=1.26,<3", "zlib=1.3.1=hb9d3cd8_2", "patchelf"),
        ("conda-forge", str(tmp_path / "local"), "https://m.test/t/made-up/ours"),
        ("--pre", "-r file:requirements.txt", "a; python_version < '4'"),
        {"LEVEL": "3.10", "DEBUG": "no", "CITY": "Zürich", "EMPTY": ""},
        "2024",
    )
    assert warnings == []


def test_empty_sections_are_allowed(tmp_path):
    text = "name: null\nchannels:\nvariables:\ndependencies: [a]"

    assert read(tmp_path, text) == (Environment(("a",)), [])


def test_what_is_ignored_is_named(tmp_path):
    text = "chanels: [a]\ndependencies: [b]\nvariables: {PATH: '/x:$PATH'}"

    environment, (key, variable) = read(tmp_path, text)

    assert environment == Environment(("b",))
    assert key.endswith("ignored: chanels")
    assert "sets PATH, which is ignored" in variable


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a conda environment"),
        ("numpy==2\npandas", "not a conda environment"),
        ("name: a", "missing required field `dependencies`"),
        ("dependencies: numpy", r"\$.dependencies"),
        ("dependencies:\n\t- numpy", "(?s)not valid YAML.*line 2"),
        ("# ours\nname:\xa0a\ndependencies: [b]", "Line 2 has a no-break space"),
        ("dependencies:\n- python: 3.12", "'python': '3.12'"),
        ("dependencies:\n- pip: requests", "'pip': 'requests'"),
        ("dependencies: [a]\ndependencies: [b]", "(?s)dependencies twice.*line 2"),
        ("dependencies: [a]\nvariables: {'A;b': c}", "the variable 'A;b'"),
        ('dependencies: ["a\\0"]', "NUL"),
        ("[" * 600, "not valid YAML"),
        ("#" * 2**21, "larger than"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(SpaceKernelsError, match=cause):
        read(tmp_path, text)


def test_a_file_in_an_unknown_encoding_is_not_guessed_at(tmp_path):
    text = "dependencies: [a]  # für uns\n"
    assert read(tmp_path, text, encoding="cp1252")[0].specs == ("a",)

    with pytest.raises(SpaceKernelsError, match="UTF-8"):
        read(tmp_path, text + "variables: {CITY: Zürich}", encoding="cp1252")
