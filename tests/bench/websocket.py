"""A cell's round trip through a server's websocket, with the extension and without it."""

import os
import time

from tests.bench.measure import compare
from tests.support.server import Server

WITHOUT = "c.ServerApp.jpserver_extensions['space_kernels.server'] = False"


def round_trip(page):
    began = time.perf_counter()
    page.run("pass")
    return time.perf_counter() - began


def rows(host, rounds):
    with Server(host.env, os.getcwd()) as ours, Server(host.env, os.getcwd(), WITHOUT) as stock:
        prompt, delayed = (server.open("a.ipynb", "python3") for server in (ours, stock))
        yield compare(
            "a cell by websocket, on a local kernel",
            lambda: round_trip(prompt),
            lambda: round_trip(delayed),
            rounds,
            against="no extension",
            warm_up=3,
        )
        ours.stop()
        stock.stop()
