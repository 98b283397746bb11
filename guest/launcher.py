"""Starts ipykernel, and gives each clone of it an identity of its own.

This file runs alone, on the image's Python, which may be older than ours. Orders arrive from the
agent on a private socket. A thread takes them, since a fork can be made in the middle of a cell.
"""

from __future__ import annotations

import sys

del sys.path[0]  # this file's folder must not shadow the user's modules

import atexit
import contextlib
import gc
import importlib
import importlib.util
import json
import os
import random
import socket
import threading
import time
import uuid
from typing import Any


def _load(preloaded: Any, modules: list[str], optional: bool) -> None:
    names = [name for name in modules if not optional or importlib.util.find_spec(name)]
    preloaded.load([*names, *(["matplotlib.pyplot"] if "matplotlib" in names else [])])


def preload(app: Any, modules: list[str], optional: bool) -> None:
    app.preloaded = app.preloaded or _beside_this_file("preloaded.py").Preloaded(app.mark)
    with app.shell.builtin_trap:  # as in a cell: pandas calls get_ipython to choose its layout
        _load(app.preloaded, modules, optional)
    with contextlib.suppress(ImportError):
        importlib.import_module("psutil")  # or ipykernel would, while it shuts down
    if "matplotlib.pyplot" in sys.modules:
        with contextlib.suppress(Exception):  # it only saves time, and any version may be there
            _draw_unseen()


def _beside_this_file(name: str) -> Any:
    """The module stays out of `sys.modules`, where it could shadow one of the user's."""
    path = os.path.join(os.path.dirname(__file__), name)
    spec = importlib.util.spec_from_file_location("space_kernels_" + name[:-3], path)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _draw_unseen() -> None:
    """Load the fonts and modules of a first plot. The choice of a backend stays the user's."""
    importlib.import_module("importlib.metadata").entry_points()  # backends are looked up there
    print_figure = importlib.import_module("IPython.core.pylabtools").print_figure
    for _ in range(2):
        figure = importlib.import_module("matplotlib.figure").Figure()
        importlib.import_module("matplotlib.backends.backend_agg").FigureCanvasAgg(figure)
        axes = figure.subplots()
        axes.plot([0, 1])
        print_figure(figure)
    if "pandas" in sys.modules:  # not Series.plot, which would choose the backend
        line = sys.modules["pandas"].Series([0, 1])
        importlib.import_module("pandas.plotting._matplotlib").LinePlot(line, ax=axes).generate()


def settle(app: Any) -> None:
    """Keep the collector off the template's objects: a visit would copy each page in each clone."""
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):  # the warm-up's error
        vars(sys).pop(name, None)
    app.preloaded.watch()
    gc.collect()
    gc.freeze()


def forget(app: Any) -> None:
    """Leave no trace of the cells that were run as a rehearsal."""
    history = app.shell.history_manager
    app.shell.reset(new_session=True)
    with history.db:
        history.db.execute("DELETE FROM history")


def individualise(app: Any, session: str) -> None:
    """Linux has fresh entropy by now. Pass it on to all that was seeded before the snapshot."""
    app.session.session = session
    app.kernel.ident = str(uuid.uuid4())
    random.seed()
    modules = sys.modules
    if "tempfile" in modules:
        vars(modules["tempfile"])["_name_sequence"] = None
    if "numpy.random" in modules:
        modules["numpy.random"].seed()
    if "torch" in modules:
        modules["torch"].seed()
    if "ssl" in modules:
        modules["ssl"].RAND_add(os.urandom(48), 48)
    if "multiprocessing" in modules:
        modules["multiprocessing"].current_process().authkey = os.urandom(32)


def claim(app: Any, cwd: str, env: dict[str, str]) -> None:
    os.environ.update(env)
    if "TZ" in os.environ:  # the C library reads a zone's file again only once TZ has changed
        os.putenv("TZ", "UTC0")
        time.tzset()
        os.putenv("TZ", os.environ["TZ"])
    time.tzset()
    if "JPY_SESSION_NAME" in env:
        app.shell.user_ns["__session__"] = env["JPY_SESSION_NAME"]
    os.chdir(os.path.expanduser(cwd))
    app.shell.starting_dir = os.getcwd()
    history = app.shell.user_ns["_dh"]
    history[:] = [type(history[0])(app.shell.starting_dir)]


def serve(app: Any, line: socket.socket, main_loop: Any) -> None:
    while data := line.recv(2**17):
        order = json.loads(data)
        if order["op"] in ("preload", "forget"):  # imports and SQLite may need the main thread
            main_loop.add_callback(answer, app, line, order)
        else:
            answer(app, line, order)
    os._exit(1)  # the agent is gone


def answer(app: Any, line: socket.socket, order: dict[str, Any]) -> None:
    try:
        globals()[order.pop("op")](app, **order)
        result = {}
    except Exception as error:
        result = {"error": f"{type(error).__name__}: {error}"[:2000]}
    line.send(json.dumps(result).encode())


def trim_overhead(app: Any) -> None:
    """Spare each cell some work that changes nothing."""
    # Each message makes debug records, which every handler then drops.
    app.log.setLevel(min((each.level for each in app.log.handlers), default=app.log.level))
    # Each message asks for this several times, and pyzmq would search for the option by name.
    zmq = importlib.import_module("zmq")
    zmq.Socket.events = zmq.Socket.EVENTS = property(lambda socket: socket.get(zmq.EVENTS))
    # On one CPU, the output thread would push the cell aside only to find that it has the GIL.
    os.sched_setscheduler(app.iopub_thread.thread.native_id, os.SCHED_BATCH, os.sched_param(0))


def finish_control(app: Any) -> None:
    """ipykernel stops its output thread first, and a shutdown request's flush would wait on it."""
    if (thread := getattr(app, "control_thread", None)) and thread.is_alive():
        with contextlib.suppress(RuntimeError):  # its loop has just closed
            thread.stop()
        thread.join()


def stand_by(line: socket.socket, mark: str) -> tuple[socket.socket, Any]:
    """Returns in each kernel that is forked from this process, with its line and its modules."""
    standby = _beside_this_file("standby.py").Standby(mark)
    modules, preloaded = json.loads(line.recv(2**17))["modules"], None
    if modules and standby.may_preload:
        preloaded = _beside_this_file("preloaded.py").Preloaded(mark)
        with standby.as_in_a_kernel():
            _load(preloaded, [*modules, "psutil"], optional=True)
        preloaded.watch()
    return standby.serve(line), preloaded


def main() -> None:
    line = socket.socket(fileno=int(os.environ.pop("SPACE_LAUNCHER_FD")))
    mark, preloaded = os.environ.pop("SPACE_PRELOAD_MARK"), None
    if os.environ.pop("SPACE_STANDBY", None):
        line, preloaded = stand_by(line, mark)
    line.set_inheritable(False)

    class App(importlib.import_module("ipykernel.kernelapp").IPKernelApp):  # type: ignore[misc]
        def init_iopub(self, context: Any) -> None:
            # By default ZMQ drops output once 1,000 messages are waiting.
            context.sndhwm = 0
            super().init_iopub(context)

    # The guest's clock can run on through a pause, which would time out a flush and say so.
    importlib.import_module("ipykernel.iostream").OutStream.flush_timeout = 10**9
    app = App.instance()
    with preloaded.kernel_starting() if preloaded else contextlib.nullcontext():
        app.initialize([*sys.argv[1:], "--HistoryManager.hist_file=:memory:"])
    app.mark, app.preloaded = mark, preloaded
    atexit.register(finish_control, app)  # the last to be registered is the first to run
    with contextlib.suppress(Exception):  # it only saves time, and any version may be there
        trim_overhead(app)
    loop = importlib.import_module("tornado.ioloop").IOLoop.current()
    orders = threading.Thread(target=serve, args=(app, line, loop), name="Launcher", daemon=True)
    vars(orders).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)  # not for debuggers
    orders.start()
    with contextlib.suppress(KeyboardInterrupt):
        app.start()


if __name__ == "__main__":
    main()
