"""A real CodeAgent, with a model that follows a script."""

import pytest
from smolagents import ChatMessage, CodeAgent, Model

import space_kernels
from space_kernels.integrations.smolagents import SpaceExecutor

pytestmark = pytest.mark.native
STEPS = [
    "numbers = [int(line) for line in open(name)]\nprint(len(numbers), 'numbers')",
    "numbers.total()",
    "import socket\nfinal_answer({'sum': sum(numbers), 'host': socket.gethostname()})",
]


class Scripted(Model):
    def __init__(self):
        super().__init__()
        self.steps, self.last_told = iter(STEPS), []

    def generate(self, messages, **options):
        self.last_told.append(str(messages[-1].content))
        return ChatMessage(role="assistant", content=f"<code>\n{next(self.steps)}\n</code>")


def test_a_code_agent_solves_a_task_in_the_vm_and_learns_of_its_mistake(host, tmp_path):
    (tmp_path / "numbers.txt").write_text("40\n2\n")
    with space_kernels.start("small", cwd=tmp_path) as kernel:
        agent = CodeAgent([], model := Scripted(), executor=SpaceExecutor(kernel))

        answer = agent.run("Add them up.", additional_args={"name": "numbers.txt"})

    assert answer == {"sum": 42, "host": "space"}
    assert "2 numbers" in model.last_told[1] and "AttributeError" in model.last_told[2]
