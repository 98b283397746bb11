"""A kernel under faults, and what it must still hold."""

import ast
import json
import subprocess
import sys
import uuid
from pathlib import Path

from tests.support.events import wait_in_folder
from tests.support.notebook import PATIENCE, Frontend

CLIENT = Path(__file__).with_name("client.py")
# It uses the workspace, the guest's disk and the output until it is told to end.
CELL = """
import contextlib, os, time
value, lines = {number}, 0
with open('log-{number}', 'ab', buffering=0) as log:
    while not os.path.exists('end-{number}'):
        log.write(b'%d\\n' % lines)
        lines += 1
        print(lines, flush=True)
        with contextlib.suppress(OSError), open(os.path.expanduser('~/pad'), 'ab', 0) as pad:
            pad.write(b'x' * 8192)
            os.fsync(pad.fileno())
        time.sleep(0.03)
"""


class Subject(Frontend):
    def __init__(self, host, folder, *, lasting):
        self.id, self.lasting, self._folder = str(uuid.uuid4()), lasting, folder
        self.value_now = None
        self.value_saved = None  # in its newest snapshot that is known to be finished
        self.hold(lasting=lasting)
        super().__init__(host.client.call("connection", kernel=self.id))

    def hold(self, **options):
        command = [sys.executable, "-P", CLIENT, self.id, json.dumps(options)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.holder = subprocess.Popen(command, cwd=self._folder, **pipes)
        assert self.holder.stdout.readline() == "True\n"

    def seems_alive(self):
        """To its client, which takes its lease again if the daemon is a new one."""
        print(file=self.holder.stdin, flush=True)
        return self.holder.stdout.readline() == "True\n"

    def kill_client(self):
        with self.holder:
            self.holder.kill()

    def close(self):
        super().close()
        self.kill_client()

    def begin_cell(self, number):
        request = self.submit(CELL.format(number=number), user_expressions={"it": "lines"})
        wait_in_folder(self._folder, (self._folder / f"log-{number}").exists)
        self.value_now = number
        return request

    def ask_value(self):
        return self.submit("", user_expressions={"it": "globals().get('value')"})

    def outcomes(self, *requests):
        """For each, the name of its error or else the value of its expression."""
        replies = {}
        while replies.keys() < set(requests):
            reply = self.client.get_shell_msg(timeout=PATIENCE)
            request = reply["parent_header"]["msg_id"]
            assert request in set(requests) - replies.keys(), f"a second reply: {reply}"
            replies[request] = reply["content"]
        while self.client.iopub_channel.msg_ready():
            self.next_output()
        return [_outcome(replies[request]) for request in requests]


def _outcome(content):
    if content["status"] != "ok":
        return content["ename"]
    return ast.literal_eval(content["user_expressions"]["it"]["data"]["text/plain"])
