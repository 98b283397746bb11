from space_kernels.images.host_settings import debian_sources, pip_options, pip_variables


def test_the_hosts_debian_mirrors_serve_the_guests_suite():
    targets = (
        "Vendor|http://vendor.test/\nDebian|http://m.test/d/\nDebian-Security|https://m.test/s/"
    )

    assert debian_sources(targets) == [
        "deb http://m.test/d/ trixie main",
        "deb https://m.test/s/ trixie-security main",
    ]


def test_a_host_with_no_debian_security_mirror_leaves_the_choice_to_mmdebstrap():
    assert debian_sources("Ubuntu|http://m.test/ubuntu/") == []
    assert debian_sources("Debian|http://m.test/d/") == []


def test_pips_variables_beat_its_files_and_local_folders_are_left_out():
    listed = (
        ":env:.index-url='https://env.test/simple?a=b'\n"
        "global.index-url='https://file.test/simple'\n"
        "global.extra-index-url='\\nfile:///srv/simple\\nhttps://more.test/simple'\n"
        "global.find-links='/srv/wheels'\n"
    )

    assert pip_variables(pip_options(listed)) == {
        "PIP_INDEX_URL": "https://env.test/simple?a=b",
        "PIP_EXTRA_INDEX_URL": "https://more.test/simple",
    }
