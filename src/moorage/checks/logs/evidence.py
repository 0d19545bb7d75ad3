"""Gather what the blocks of one log show, each thing once."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from moorage.catalog.problem import Problem
from moorage.catalog.signature import Rank, Signature
from moorage.checks.logs.blocks import Block
from moorage.checks.logs.clues import bare_model_types, by_place
from moorage.checks.logs.phrases import find_phrases
from moorage.checks.logs.quoting import quote, redact, without_prefix
from moorage.checks.pages import by_code

# A traceback shows source code, with the messages of errors that were never raised.
_SOURCE = re.compile(
    rb"\braise \w[\w.]*\(|\bexcept [\w.(]|\bf[\"']|^ *(?:-+>|\xe2\x94\x82[^\w]*| ) {0,6}\d{1,5} "
)
_HARMLESS = re.compile(
    rb"Could not (?:load dynamic library|import )|Unable to (?:register cu|use Flash)|Failed to im"
    rb"port from vllm|Disabling exllama"
)
_WARNING = re.compile(r"Warning: |\bWARN(?:ING)?\b")
_OWN = re.compile(rb"\[(?:(?<=error\[)|(?<=warning\[))([a-z0-9-]{3,60})\]: ")
_EXCEPTION = re.compile(rb"E(?:rror|xception|RROR)\]?:? ")
_RAISED = re.compile(r"\w(?:Error|Exception): |^Exception: ")
_RERAISED = re.compile(r"PredictionException|ModelError|CalledProcessError|HaltServer")
_BODY = re.compile(rb"[^\n\v{]{0,400}\{[^{}]{0,200}?\bmessage['\"]:")
_NAME = re.compile(rb"[\w./+=<>~!-]{0,120}\w")


@dataclass(frozen=True, slots=True)
class Hit:
    signature: Signature
    rank: Rank
    start: int
    end: int
    words: int
    name_at: int = -1


@dataclass(slots=True)
class Sighting:
    """The first line that shows a problem."""

    signature: Signature
    rank: Rank
    line: int
    quoted: str
    name: str
    count: int = 1


@dataclass(slots=True)
class Evidence:
    problems: dict[str, Problem] = field(default_factory=by_code)
    sightings: dict[tuple[str, Rank], Sighting] = field(default_factory=dict)
    # Whether it is a real exception and not just an error line, its line number, and its text.
    exception: tuple[bool, int, str] | None = None
    # What the place of that exception suggests.
    guess: Sighting | None = None

    def read(self, block: Block) -> None:
        taken = bytearray(len(block.text) + 1)
        kept = []
        hits = [*self._own_findings(block), *_hits(block)]
        for hit in sorted(hits, key=lambda hit: (hit.signature.rank, -hit.words)):
            if taken.find(1, hit.start, hit.end) < 0:
                taken[hit.start : hit.end] = b"\1" * (hit.end - hit.start)
                kept.append(hit)
        counted = set()
        for hit in sorted(kept, key=lambda hit: (hit.rank, hit.start)):
            line = hit.signature.code, block.line_start(hit.start)
            if hit.start < block.own and line not in counted:
                counted.add(line)
                self._record(block, hit)
        self._keep_last_exception(block, taken)

    def _record(self, block: Block, hit: Hit) -> None:
        key = hit.signature.code, hit.rank
        if key in self.sightings:
            self.sightings[key].count += 1
            return
        name = _NAME.match(block.text, hit.name_at) if hit.name_at >= 0 else None
        self.sightings[key] = Sighting(
            hit.signature,
            hit.rank,
            block.line_number(hit.start),
            quote(block, hit.start, hit.end - 1),
            redact(name[0].decode()) if name else "",
        )

    def _own_findings(self, block: Block) -> Iterator[Hit]:
        """Each claims its whole line, which may quote another program's message."""
        for match in deque(_OWN.finditer(block.text), maxlen=100):
            if problem := self.problems.get(match[1].decode()):
                failed = block.text.endswith(b"error", 0, match.start())
                rank = Rank.CAUSE if failed else Rank.WARNING
                end = block.line_end(match.end())
                yield Hit(Signature(problem.code, ""), rank, match.start(), end, words=1000)

    def _keep_last_exception(self, block: Block, taken: bytearray) -> None:
        for match in reversed(deque(_EXCEPTION.finditer(block.text, 0, block.own), maxlen=20)):
            at = match.start()
            start, end = block.line_start(at), block.line_end(at)
            if taken.find(1, start, end) >= 0 or _SOURCE.search(block.text[start:at]):
                continue
            line = without_prefix(block.text[start:end])
            real = bool(_RAISED.search(line)) and not _RERAISED.search(line)
            number = block.line_number(at)
            if self.exception is None or (real, number) > self.exception[:2]:
                self.exception = real, number, quote(block, at, _end_of_body(block, at))
                self.guess = None
                if real and (place := by_place(block, at)):
                    self.guess = Sighting(place, place.rank, *self.exception[1:], name="")
            if real:
                return


def _end_of_body(block: Block, at: int) -> int:
    """A ModelError has the endpoint's own message some lines further on."""
    body = _BODY.match(block.text, at)
    return body.end() if body else at


def _hits(block: Block) -> Iterator[Hit]:
    for signature, match in bare_model_types(block):
        yield Hit(signature, signature.rank, *match.span(), 2, match.start(1))
    for phrase, match in find_phrases(block):
        lead = block.text[block.line_start(match.start()) : match.start()]
        if _SOURCE.search(lead) or _HARMLESS.search(lead):
            continue
        rank = phrase.signature.rank
        if b"WARN" in lead.upper() and _WARNING.search(without_prefix(lead)):
            rank = max(rank, Rank.WARNING)
        name_at = match.start("name") if match.lastgroup else -1
        yield Hit(phrase.signature, rank, *match.span(), len(phrase.words), name_at)
