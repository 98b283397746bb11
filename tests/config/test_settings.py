from pathlib import Path

import pytest

from space_kernels import SpaceKernelsError
from space_kernels.base.text import printable
from space_kernels.base.units import GIB, MIB, parse_duration
from space_kernels.config.settings import load_config, parse_config

SAMPLE = """vmm = "qemu"
firecracker = "bin/firecracker"

[profiles.Analysis]
display_name = "Análisis"
memory = "2GiB"
preload = ["numpy"]
env = { MODE = "dev", THREADS = 2, FAST = true }
pass_env = "TZ"
"""


def profile(settings):
    return parse_config(f"[profiles.a]\n{settings}".encode(), Path()).profile("a")


def test_a_config_reads_as_written():
    config = parse_config(SAMPLE.encode(), Path("/etc"))
    analysis = config.profile("analysis")

    assert (config.vmm, config.firecracker) == ("qemu", Path("/etc/bin/firecracker"))
    assert (analysis.display_name, analysis.memory) == ("Análisis", 2 * GIB)
    assert analysis.env == {"MODE": "dev", "THREADS": "2", "FAST": "true"}
    assert (analysis.preload, analysis.pass_env) == (("numpy",), ("TZ",))
    assert "python" in config.profiles


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_way_an_editor_saved_it_makes_no_difference(mark, encoding, newline):
    saved = (mark + SAMPLE).replace("\n", newline).encode(encoding)

    assert parse_config(saved, Path()) == parse_config(SAMPLE.encode(), Path())


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_a_byte_that_is_not_text_is_reported_on_its_own_line(mark):
    with pytest.raises(SpaceKernelsError, match="Line 3 is not UTF-8"):
        parse_config(mark.encode() + b"#\n#\n#\xe9\n", Path())


@pytest.mark.parametrize(
    "size", ["2GiB", "2 GB", "2g", "2G", "2Gi", " 2 gb ", "2048M", "2.0GB", "2\u00a0GB"]
)
def test_ordinary_spellings_of_a_size_agree(size):
    assert profile(f'memory = "{size}"').memory == 2048 * MIB


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        ("7 Days", 604800),
        ("1.5h", 5400),
        ("30", None),
        ("1mo", None),
        ("-1m", None),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    ("settings", "cause", "fix"),
    [
        ('memroy = "2g"', "Unknown key 'profiles.a.memroy'", "Did you mean 'memory'?"),
        ('memory = "2 bananas"', "profiles.a.memory cannot be '2 bananas'", '"2GiB"'),
        ('memory = "1,024 MB"', "profiles.a.memory", "a number and a unit"),
        ("memory = 2048", "profiles.a.memory cannot be 2048", "a number and a unit"),
        ('memory = "16m"', "profiles.a.memory", 'at least "256MiB"'),
        ("memory = 2GiB", "line 2", "straight quotes"),
        ("vcpus = 0", "profiles.a.vcpus", "from 1 to 32"),
        ("pool = true", "profiles.a.pool", "whole number"),
        ('preload = ["scikit-learn"]', "profiles.a.preload[0]", "a module name"),
        ('env = { "A=B" = "c" }', "A name in profiles.a.env", "a variable name"),
        ('env = "A=B"', "profiles.a.env", "a table"),
        ("[profiles.A]", "Two profiles are named 'a'", "Rename"),
        ('[profiles."../x"]', "A profile's name", "letters"),
        ("[profile.b]", "Unknown key 'profile'", "'profiles'"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(settings, cause, fix):
    with pytest.raises(SpaceKernelsError) as caught:
        profile(settings)

    assert cause in caught.value.cause
    assert fix in caught.value.fix


def test_an_error_names_the_file_and_a_missing_file_means_the_defaults(tmp_path):
    file = tmp_path / "config.toml"
    assert load_config(file).vmm == "auto"

    file.write_bytes(b'\nvmm = "\xe9"')
    with pytest.raises(SpaceKernelsError, match=f"{file}: Line 2 is not UTF-8"):
        load_config(file)


def test_escape_codes_are_spelt_out_and_colours_dropped():
    assert printable("\x1b[31mred\x1b[0m\x1b]0;title\x07\r\n\tż") == "red\\x1b]0;title\\x07\n\tż"
