"""The fault run: `python -m tests.faults.run LANE SEED COUNT`, in a mount namespace of its own.

In each round a cell runs, an operation begins, and a fault strikes. Then every request must have
its reply or its error, the other kernel must be unharmed, and no finished snapshot may be gone.
"""

import contextlib
import os
import signal
import sys
import tempfile
import time
import uuid
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from space_kernels import SpaceKernelsError
from space_kernels.provisioner import launch_request
from tests.end_to_end.faults.plan import FAULTS, OPERATIONS, WITH_PAGER, WITHOUT_SNAPSHOTS, plan
from tests.end_to_end.faults.small_disk import host_on_small_disk
from tests.end_to_end.faults.subject import Subject
from tests.end_to_end.load.census import processes_in
from tests.support.events import wait_for_exit
from tests.support.notebook import PATIENCE, attach
from tests.support.pager import kill_servers

FIRST_GUESS_SECONDS = 0.3


class Run(contextlib.ExitStack):
    def __init__(self, host, folder):
        super().__init__()
        self.host, self.folder = host, folder
        self.subjects = {}
        self.snapshots = {}  # id -> kernel and value
        self.seconds = defaultdict(lambda: FIRST_GUESS_SECONDS)
        self.tally = Counter()
        self.thread = self.enter_context(ThreadPoolExecutor(1))
        for lasting in (False, True):
            self.renew(lasting)

    def call(self, name, subject, /, **arguments):
        return self.host.client.call(name, kernel=subject.id, **arguments)

    def renew(self, lasting):
        if old := self.subjects.get(lasting):
            self.call("release", old)
            old.close()
        subject = self.subjects[lasting] = Subject(self.host, self.folder, lasting=lasting)
        self.callback(subject.close)
        if lasting and self.host.lane != "process":  # so that even a short run has one to lose
            subject.outcomes(subject.submit("value = 0", user_expressions={"it": "value"}))
            subject.value_now = 0
            self.operate("checkpoint", subject, 0)

    def operate(self, operation, subject, number):
        began = time.monotonic()
        match operation:
            case "start":
                launch = launch_request(self.host.client, self.folder, {})
                kernel = str(uuid.uuid4())
                self.host.client.call(
                    "start", kernel=kernel, key="k", profile="small", launch=launch
                )
            case "checkpoint":
                snapshot = self.call("checkpoint", subject, name=f"round {number}")
                self.snapshots[snapshot["id"]], subject.value_saved = (subject.id, number), number
            case "suspend":
                self.call("suspend", subject)
                subject.value_saved = number
                self.call("resume", subject)
            case "pause":
                self.call("pause", subject)
                self.call("resume", subject)
            case "fork":
                self.call("fork", subject)
                subject.value_saved = number
            case "nothing":
                return
        self.seconds[operation] = time.monotonic() - began

    def strike(self, fault, subject):
        """False if there was no VM to strike, as in the middle of a suspend."""
        match fault:
            case "daemon":
                self.host.daemon.kill()
                self.host.daemon.wait()
            case "disk":
                self.host.fill()
            case "client":
                subject.kill_client()
            case "pager":
                return kill_servers(self.host)
            case "link":
                return self.call("cut_any_link", subject)
            case "agent":
                if not (pid := self.call("crash_agent", subject)):
                    return False
                wait_for_exit(pid)
            case "vmm":
                if not (pid := self.call("describe", subject)["pid"]):
                    return False
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                wait_for_exit(pid)
        return True

    def mend(self, fault, subject):
        if fault == "daemon":
            self.host.start_daemon()
            assert all(each.seems_alive() for each in self.subjects.values())
        elif fault == "disk":
            self.host.free()
        elif fault == "client" and subject.lasting:
            subject.hold(attach=True)

    def play(self, number, round_):
        subject, end = self.subjects[round_.lasting], self.folder / f"end-{number}"
        if round_.fault == "pager":  # so that the cell runs in a VM that is still loading
            self.call("suspend", subject)
            subject.value_saved = subject.value_now
        cell, saved_before = subject.begin_cell(number), subject.value_saved
        operation = self.thread.submit(self.operate, round_.operation, subject, number)
        time.sleep(round_.moment * self.seconds[round_.operation])
        struck = self.strike(round_.fault, subject)
        self.tally["struck" if struck else "missed"] += 1
        if error := operation.exception(PATIENCE):
            assert isinstance(error, SpaceKernelsError), error
            assert round_.fault not in ("link", "pager"), error
            print("  refused:", error.cause, flush=True)
        if round_.fault == "agent" and saved_before is not None:
            subject.value_saved = saved_before  # this round's snapshot may be of a dying guest
        if round_.fault == "disk":
            time.sleep(round_.moment)  # for the guest to run into it too
        if round_.ends_early:
            end.touch()
        self.mend(round_.fault, subject)
        end.touch()
        self.judge(number, round_, subject, cell, struck)
        self.check_the_rest(self.subjects[not round_.lasting])

    def judge(self, number, round_, subject, cell, struck):
        ends_kernel = round_.fault == "client" and not subject.lasting
        if not ends_kernel:
            with contextlib.suppress(SpaceKernelsError):
                self.call("resume", subject)
        (outcome,) = subject.outcomes(cell)
        self.tally[f"{round_.fault}: {'finished' if isinstance(outcome, int) else outcome}"] += 1
        print("  the cell:", outcome, flush=True)
        if ends_kernel:
            assert isinstance(outcome, int) or outcome == "KernelDied"
            self.renew(subject.lasting)
        elif struck and round_.fault in ("vmm", "agent"):
            self.judge_after_a_lost_vm(subject, outcome)
        else:
            self.judge_unharmed(number, round_, subject, outcome)

    def judge_after_a_lost_vm(self, subject, outcome):
        if self.call("describe", subject)["exited"]:
            assert (outcome, subject.value_saved) == ("KernelDied", None)
            assert not subject.seems_alive()
            self.renew(subject.lasting)
            return
        assert isinstance(outcome, int) or outcome == "KernelRewound"
        (value,) = subject.outcomes(subject.ask_value())
        assert (subject.value_saved or 0) <= value <= subject.value_now
        subject.value_now = subject.value_saved = value

    def judge_unharmed(self, number, round_, subject, outcome):
        assert subject.outcomes(subject.ask_value()) == [number]
        excuses = {"ReplyLost"} if round_.fault == "daemon" else set()
        if round_.fault == "daemon" and round_.operation == "suspend":
            excuses.add("KernelRewound")  # to that very snapshot, as the value shows
        assert isinstance(outcome, int) or outcome in excuses
        if isinstance(outcome, int) and round_.operation != "fork":  # a fork writes there too
            written = (self.folder / f"log-{number}").read_text().split()
            assert written == [str(line) for line in range(outcome)]

    def check_the_rest(self, bystander):
        assert bystander.outcomes(bystander.ask_value()) == [bystander.value_now]
        assert self.snapshots.keys() <= {each["id"] for each in self.host.client.call("snapshots")}
        self.stop_all(but={each.id for each in self.subjects.values()})

    def stop_all(self, but=()):
        for kernel in self.host.client.call("list"):
            if kernel["id"] not in but:
                self.host.client.call("release", kernel=kernel["id"])

    def check_the_end(self):
        for snapshot, (kernel, value) in self.snapshots.items():
            (fork,) = self.host.client.call("fork", kernel=kernel, snapshot=snapshot)
            with attach(self.host, fork) as restored:
                assert restored.value("value") == value
        self.tally["snapshots restored"] = len(self.snapshots)
        self.stop_all()
        assert self.host.leftovers() == []
        assert processes_in(self.host.home) == []
        assert " ERROR " not in self.host.paths.log.read_text()


def main(lane, seed, count):
    operations = WITHOUT_SNAPSHOTS if lane == "process" else OPERATIONS
    rounds = plan(
        int(seed), int(count), operations, WITH_PAGER if lane == "firecracker" else FAULTS
    )
    with host_on_small_disk(lane) as host, tempfile.TemporaryDirectory() as folder:
        try:
            with Run(host, Path(folder)) as run:
                for number, round_ in enumerate(rounds, start=1):
                    print(number, round_, flush=True)
                    run.play(number, round_)
                run.check_the_end()
        except BaseException:
            print(host.paths.log.read_text()[-8000:])
            raise
    print(*(f"{count:4} {what}" for what, count in sorted(run.tally.items())), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
