"""A guest that is only an object. It speaks the real link, and is whole once pickled.

Its kernel's one skill is to remember: a cell is a word and a duration, and the reply lists every
word that the process, and the disk, has been given.
"""

import copyreg
import json
from collections import deque

from space_kernels.link.endpoint import GuestEndpoint
from space_kernels.link.jupyter import Message, compose, error_content
from space_kernels.link.streams import Stream

copyreg.pickle(memoryview, lambda view: (bytes, (bytes(view),)))


class Guest:
    def __init__(self):
        self.link = GuestEndpoint(self._report_exit)
        self.words = None  # while there is no process
        self.session, self.info = "", {"status": "ok", "implementation": "memory"}
        self.cell = None  # the request that is running
        self._queue, self._exit = deque(), None

    def take_messages(self):
        for stream in (Stream.AGENT, Stream.CONTROL, Stream.SHELL):
            while not self.link.is_quiet(stream) and (parts := self.link.next_message(stream)):
                if stream is Stream.AGENT:
                    self._obey(json.loads(parts[0]))
                elif self.words is not None and stream is Stream.SHELL:
                    self._queue.append(Message.from_wire(parts))
                    self._next_request()
                elif self.words is not None:
                    self._reply(stream, request := Message.from_wire(parts), {"status": "ok"})
                    if request.type == "shutdown_request":
                        self.exit(0)

    def _say(self, words):
        self.link.send(Stream.AGENT, [json.dumps(words).encode()])

    def _report_exit(self):
        if self._exit:
            self._say(self._exit)

    def exit(self, code):
        if self.words is not None:
            self.words = self.cell = None
            self._queue.clear()
            self._exit = {"event": "exited", "code": code, "output": ""}
            self._report_exit()

    def _obey(self, order):
        answer, has_process = {"id": order["id"]}, self.words is not None
        match order:
            case {"op": "start"} if has_process:
                answer["error"] = "RuntimeError: a kernel is already running"
            case {"op": "start"}:
                self.words, self.session, self._exit = [], "", None
            case {"op": "signal", "number": 2} if self.cell:
                self._end_cell({"status": "error", **error_content("KeyboardInterrupt", "")})
            case {"op": "signal", "number": 9 | 15 as number} if has_process:
                self.exit(-number)
            case {"op": "signal"}:
                self._report_exit()
            case {"op": "launcher"} if not has_process:
                answer["error"] = "RuntimeError: the kernel exited"
            case {"op": "launcher", "order": {"op": "individualise", "session": session}}:
                self.session = session
        self._say(answer)

    def _publish(self, kind, content, request):
        self.link.send(Stream.IOPUB, compose(kind, content, self.session, request.header).to_wire())

    def _reply(self, stream, request, content):
        kind = request.type.replace("_request", "_reply")
        reply = compose(kind, content, self.session, request.header, request.route)
        self.link.send(stream, reply.to_wire())
        self._publish("status", {"execution_state": "idle"}, request)

    def _next_request(self):
        while self._queue and not self.cell:
            request = self._queue.popleft()
            self._publish("status", {"execution_state": "busy"}, request)
            if "word" in request.content:
                self._publish("execute_input", {}, request)
                self.cell = request
            else:
                self._reply(Stream.SHELL, request, self.info)

    def finish_cell(self, disk):
        """`disk` is the path of the VM's."""
        self.words.append(word := self.cell.content["word"])
        with disk.open("a") as file:
            print(word, file=file)
        written = disk.read_text().split()
        self._end_cell({"status": "ok", "words": self.words, "disk": written, "by": self.session})

    def _end_cell(self, content):
        cell, self.cell = self.cell, None
        self._reply(Stream.SHELL, cell, content)
        self._next_request()
