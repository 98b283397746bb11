"""What a user's kernel takes from the user, and not from the daemon."""


def test_each_user_has_their_own_time_zone(ada, bob):
    kernels = ada.start(env={"TZ": "Asia/Tokyo"}), bob.start(env={"TZ": "XXX+3"})

    offsets = [each.value("time.strftime('%z')", "import time") for each in kernels]

    assert offsets == ["+0900", "-0300"]
