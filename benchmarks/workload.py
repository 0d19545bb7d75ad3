"""The summarise workload: distinct documents of 60 to 260 words, and 64 greedy tokens for each."""

import random
from pydoc_data.topics import topics

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NEW_TOKENS = 64
INSTRUCTION = "You summarise documents in one sentence."
_QUESTIONS = (
    "Write a short story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "What should I see in Lisbon, and why?",
    "Write a letter that asks a neighbour to cut back a tree.",
    "How do tides come about?",
    "Give me advice for my first week in a new job.",
    "Describe how bread is baked.",
)

Conversation = list[dict[str, str]]


def conversations(count: int, seed: int) -> list[Conversation]:
    """Passages of Python's own help text, with lengths spread evenly over the range."""
    words = [word for name in sorted(topics) for word in topics[name].split()]
    chance = random.Random(seed)
    lengths = [60 + (200 * index + 100) // count for index in range(count)]
    chance.shuffle(lengths)
    result = []
    for length in lengths:
        start = chance.randrange(len(words) - length)
        document = "Document: " + " ".join(words[start : start + length])
        result.append(
            [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": document}]
        )
    return result


def free_writing(count: int, seed: int) -> list[Conversation]:
    """Short questions, whose answers have nothing to copy from them."""
    asked = (_QUESTIONS[(seed + index) % len(_QUESTIONS)] for index in range(count))
    return [[{"role": "user", "content": question}] for question in asked]


def with_long_instruction(work: list[Conversation]) -> list[Conversation]:
    """The same documents behind one system prompt of about 1,000 tokens."""
    rules = " ".join(topics["assignment"].split()[:700])
    system = {"role": "system", "content": f"{INSTRUCTION} Background: {rules}"}
    return [[system, *messages[1:]] for messages in work]
