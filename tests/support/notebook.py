"""A kernel and a stock client, driven the way a notebook drives them."""

import ast
import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

from jupyter_client import BlockingKernelClient, KernelManager

PATIENCE = 600  # only a failing test waits this long


@dataclass
class Result:
    reply: dict
    messages: list

    def of_type(self, kind):
        return [message for message in self.messages if message["msg_type"] == kind]

    def stream(self, name):
        contents = (message["content"] for message in self.of_type("stream"))
        return "".join(content["text"] for content in contents if content["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def error(self):
        return self.reply["content"].get("ename")


class Frontend:
    def __init__(self, connection_info):
        self.client = BlockingKernelClient()
        self.client.load_connection_info(connection_info)
        self.client.start_channels(hb=False)
        assert self.next_output()["msg_type"] == "iopub_welcome"

    def close(self):
        self.client.stop_channels()

    def next_output(self):
        return self.client.get_iopub_msg(timeout=PATIENCE)

    def wait_for_output(self, text):
        while text not in self.next_output()["content"].get("text", ""):
            pass

    def wait_for(self, kind):
        while self.next_output()["msg_type"] != kind:
            pass

    def finish(self, request_id):
        messages = []
        while not messages or messages[-1]["content"].get("execution_state") != "idle":
            message = self.next_output()
            if message["parent_header"].get("msg_id") == request_id:
                messages.append(message)
        while True:
            reply = self.client.get_shell_msg(timeout=PATIENCE)
            if reply["parent_header"]["msg_id"] == request_id:
                return Result(reply, messages)

    def submit(self, code, **options):
        return self.client.execute(code, stop_on_error=False, **options)

    def attempt(self, code):
        return self.finish(self.submit(code))

    def run(self, code):
        result = self.attempt(code)
        assert not result.error, "\n".join(result.reply["content"]["traceback"])
        return result

    def value(self, expression, setup=""):
        printed = self.run(f"{setup}\nprint(repr(({expression})))").stdout
        return ast.literal_eval(printed.splitlines()[-1])

    def control(self, kind, content):
        request = self.client.session.msg(kind, content)
        self.client.control_channel.send(request)
        return self.client.get_control_msg(timeout=PATIENCE)["content"]


class Notebook(Frontend):
    def __init__(self, profile, **options):
        self.manager = KernelManager(kernel_name=f"space-{profile}")
        self.manager.start_kernel(**options)
        self.id = self.manager.kernel_id
        super().__init__(self.manager.get_connection_info())

    def close(self):
        super().close()
        if self.manager.has_kernel:
            self.manager.shutdown_kernel(now=True)
        else:
            self.manager.cleanup_resources()


@contextlib.contextmanager
def attach(host, kernel_id):
    """A client for a kernel that has no manager. The kernel is stopped afterwards."""
    file = Path(host.client.call("connect", kernel=kernel_id))
    try:
        with contextlib.closing(Frontend(json.loads(file.read_text()))) as frontend:
            yield frontend
    finally:
        host.client.call("stop", kernel=kernel_id)
