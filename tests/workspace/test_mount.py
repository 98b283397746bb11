"""The whole workspace, from system calls on a FUSE mount to the host's folder."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.reach import in_user_namespace

HERE = Path(__file__).parent
PROGRAMS = runpy.run_path(str(HERE / "programs.py"))["PROGRAMS"]
LOCKING = re.findall(r"^def ([a-z]\w+)\(\):", (HERE / "locking.py").read_text(), re.MULTILINE)


@pytest.fixture
def run(tmp_path):
    for name in ("host", "mount", "other"):
        (tmp_path / name).mkdir()

    def run(module, function, *arguments, **options):
        command = [
            *in_user_namespace("--map-root-user", "--mount"),
            sys.executable,
            HERE / "stack.py",
        ]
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
    assert not [path for path in on_host if path.is_symlink() or path.is_fifo() or path.is_socket()]
    assert {p.name for p in on_host if p.name.startswith(".")} <= {".space-kernels", ".gitignore"}


@pytest.mark.parametrize("name", PROGRAMS)
def test_ordinary_programs_work_in_a_draft(run, tmp_path, name):
    run("programs", name, draft=True)

    assert not list((tmp_path / "host").iterdir())


@pytest.mark.parametrize(
    "name",
    [
        "the_hosts_changes_show_at_once",
        "a_directory_that_the_host_replaces_shows_at_once",
        "a_write_is_on_the_host_when_it_returns",
        "dot_entries_and_links_are_kept_for_kernels",
        "what_is_kept_is_out_of_reach_by_its_own_name",
        "dot_names_that_are_data_are_ordinary_files",
        "a_write_over_a_hidden_folder_is_reported",
        "a_link_is_there_for_the_next_kernel_and_never_for_the_host",
        "a_table_commits_by_hard_link",
        "a_hard_linked_file_changes_only_if_all_its_names_are_in_view",
        "a_folder_that_the_host_makes_anew_shows",
        "an_open_file_that_the_host_takes_away_is_reported",
        "the_hosts_hidden_entries_survive",
        "setuid_does_not_reach_the_host",
        "a_setuid_or_setgid_bit_that_is_dropped_is_reported",
        "a_umask_that_the_kernel_sets_is_the_only_one",
        "a_directorys_time_follows_what_is_kept_in_it",
        "a_pipe_is_reported_in_each_kernel_that_finds_it",
        "a_write_through_a_mapping_is_reported_however_brief",
        "a_listing_fails_rather_than_leave_out_what_is_kept",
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


def test_where_git_is_shown_it_sees_what_the_hosts_git_sees(run):
    run("scenarios", "git_sees_the_tree_as_the_hosts_git_does", show=[".git", ".env"])


def test_the_way_to_a_shared_folder_cannot_be_written(run, tmp_path):
    for name in ("notebooks", "data"):
        (tmp_path / "host/project" / name).mkdir(parents=True)
    shares = {"project/notebooks": True, "project/data": False}
    run("scenarios", "only_shared_folders_can_be_written", shares=shares)


@pytest.mark.parametrize("name", LOCKING)
def test_with_locks(run, name):
    run("locking", name)


def test_a_read_only_workspace_refuses_every_change(run):
    run("scenarios", "nothing_can_change", shares={"": False})


def test_a_full_host_disk_is_reported_and_loses_nothing(run):
    run("scenarios", "a_full_disk_is_reported_and_loses_nothing", host_size="1m")
