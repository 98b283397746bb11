"""The whole workspace, from system calls on a FUSE mount to the host's folder."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PROGRAMS = runpy.run_path(str(HERE / "programs.py"))["PROGRAMS"]


@pytest.fixture
def run(tmp_path):
    for name in ("host", "mount", "private"):
        (tmp_path / name).mkdir()

    def run(module, function, *arguments, **options):
        command = ["unshare", "--map-root-user", "--mount", sys.executable, HERE / "stack.py"]
        command += [tmp_path, json.dumps(options), module, function, *map(json.dumps, arguments)]
        environment = {**os.environ, "PYTHONPATH": str(HERE.parents[1])}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        assert "Traceback" not in result.stderr

    return run


@pytest.mark.parametrize("name", PROGRAMS)
def test_ordinary_programs_work(run, tmp_path, name):
    run("programs", name)

    on_host = list((tmp_path / "host").rglob("*"))
    assert not [path for path in on_host if path.name.startswith(".") or path.is_symlink()]


@pytest.mark.parametrize(
    "name",
    [
        "the_hosts_changes_show_at_once",
        "a_directory_that_the_host_replaces_shows_at_once",
        "a_write_is_on_the_host_when_it_returns",
        "dot_entries_and_links_stay_in_the_guest",
        "the_hosts_hidden_entries_survive",
        "a_new_directory_inherits_no_private_entries",
        "setuid_and_hard_links_do_not_reach_the_host",
        "the_hosts_permissions_apply",
        "threads_write_while_their_directory_is_renamed",
        "small_files_take_few_round_trips",
    ],
)
def test_both_sides_agree_that(run, name):
    run("scenarios", name)


@pytest.mark.parametrize("seed", range(4))
def test_random_operations_match_a_plain_folder(run, seed):
    run("programs", "random_operations", seed)


def test_calls_resent_to_a_new_server_take_effect_once(run):
    run("programs", "random_operations", 100, replay=True)


def test_a_folder_of_fifty_thousand_entries_lists_in_a_few_calls(run, tmp_path):
    (tmp_path / "seed").touch()
    for number in range(50_000):
        os.link(tmp_path / "seed", f"{tmp_path}/host/{number}")

    run("programs", "lists_a_large_folder")

    assert (tmp_path / "calls").stat().st_size < 20


def test_dot_names_that_the_profile_lists_are_shared(run):
    run("scenarios", "shown_names_are_shared", show=[".git"])


def test_a_read_only_workspace_refuses_every_change(run):
    run("scenarios", "nothing_can_change", writable=False)


def test_a_full_host_disk_is_reported_and_loses_nothing(run):
    run("scenarios", "a_full_disk_is_reported_and_loses_nothing", host_size="1m")
