"""An engine from outside Moorage, which answers with the words of its prompt.

Its package would register it in pyproject.toml:

    [project.entry-points."moorage.engines"]
    echo = "toy_engine:SPEC"
"""

from collections import deque

from moorage.core.requests import Chat
from moorage.engines.protocol import WorkerEngine
from moorage.engines.spec import WorkerSpec
from moorage.engines.text.output_processor import OutputProcessor


class EchoSpec(WorkerSpec):
    name, title = "echo", "Echo"
    # Moorage refuses a request that sets any other field.
    request_fields = {"stream", "stop", "max_new_tokens", "default_new_tokens", "require_room"}
    requirements = ("moorage-echo==1.0",)

    def unsupported_reason(self, plan, host):
        return None if plan.task.family == "decoder" else f"cannot do {plan.task.name}"

    def load(self, plan):
        # A real engine imports its library here, so that the front process never does.
        return EchoEngine(self, plan)


class EchoEngine(WorkerEngine):
    def __init__(self, spec, plan):
        super().__init__(spec, plan)
        self._running = deque()

    def summary(self):
        return "echo, continuous batching"

    def add_request(self, request, handle):
        prompt = request.prompt
        words = (prompt.messages[-1].text if isinstance(prompt, Chat) else prompt).split()
        limit = request.sampling.max_new_tokens or request.default_new_tokens
        output = OutputProcessor(request, handle, request.sampling.stop)
        output.prompt_tokens = len(words)
        self._running.append((output, words, limit))

    def step(self):
        """Give the next request one word, and put it back in the queue unless it is over."""
        if not self._running:
            return False
        output, words, limit = running = self._running.popleft()
        if output.stopped or output.new_tokens == len(words):
            output.finish("eos")
        elif output.new_tokens == limit:
            output.finish("length")
        elif not output.finished:
            output.add_text(f"{words[output.new_tokens]} ")
            output.new_tokens += 1
            self._running.append(running)
        return True


SPEC = EchoSpec()
