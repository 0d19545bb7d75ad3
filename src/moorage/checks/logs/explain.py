"""Scan a log with the log rules, and name the cause behind it."""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

from moorage.catalog.problem import Problem
from moorage.checks.logs.blocks import LogBlock, read_blocks
from moorage.checks.logs.quoting import quote, redact, without_prefix
from moorage.checks.logs.rule import MAX_MATCHES, LogRule, Rank, normalise
from moorage.checks.logs.rules import log_rules
from moorage.checks.registry import by_code, find_problem
from moorage.core.findings import Finding, Severity

NOT_RECOGNISED = Problem(
    "not-recognised",
    "settings",
    "No known cause was found in this log. {last}",
    "Give the endpoint's whole log, from its start, or run `moorage check` on the model.",
    "note",
    about="The log holds no message that Moorage knows as a cause.",
)

_SEVERITY: dict[Rank, Severity] = {
    Rank.CAUSE: "error",
    Rank.LIKELY: "warning",
    Rank.WARNING: "warning",
    Rank.SYMPTOM: "note",
}
# A traceback shows source code, with the messages of errors that were never raised.
_SOURCE_CODE = re.compile(
    rb"\braise (?:\w[\w.]*\(|[\w.]*$)|\bexcept [\w.(]|\bf[\"']"
    rb"|^ *(?:-+>|\xe2\x94\x82[^\w]*| ) {0,6}\d{1,5} "
)
# Libraries start a line in these ways when they do without something that is optional.
_HARMLESS = re.compile(
    rb"Could not (?:load dynamic library|import )|Unable to (?:register cu|use Flash)"
    rb"|Failed to import from vllm|Disabling exllama"
)
_WARNING = re.compile(r"Warning: |\bWARN(?:ING)?\b")
_MOORAGE_FINDING = re.compile(rb"\[(?:(?<=error\[)|(?<=warning\[))([a-z0-9-]{3,60})\]: ")
_ERROR_LINE = re.compile(rb"E(?:rror|xception|RROR)\]?:? ")
_RAISED = re.compile(r"\w(?:Error|Exception): |^Exception: ")
_RERAISED = re.compile(r"PredictionException|ModelError|CalledProcessError|HaltServer")
# SageMaker's ModelError has the endpoint's own message some lines further on.
_RESPONSE_BODY = re.compile(rb"[^\n\v{]{0,400}\{[^{}]{0,200}?\bmessage['\"]:")
_NAME = re.compile(rb"[\w./+=<>~!-]{0,120}\w")
_FRAME = re.compile(rb"File ['\"]?([^\s'\",]{1,300}\.py|<template>)")
# This file raises on behalf of whichever module was asked for an attribute.
_TORCH_MODULE = b"torch/nn/modules/module.py"
_TRACEBACK_BYTES = 1500


@dataclass(frozen=True, slots=True)
class RuleMatch:
    """Where a block matches a rule. Of two that overlap, the more specific is kept."""

    rule: LogRule
    rank: Rank
    start: int
    end: int
    specificity: int
    name: str = ""


@dataclass(slots=True)
class Occurrence:
    """The first line that shows a problem, and how many lines show it."""

    rule: LogRule
    rank: Rank
    line: int
    quoted: str
    name: str = ""
    count: int = 1

    def finding(self, where: str) -> Finding:
        problem, fix = find_problem(self.rule.code), self.rule.fix
        times = f"{self.count} times" if self.count < MAX_MATCHES else f"{MAX_MATCHES}+ times"
        parts = (
            "Likely, but this line has other causes too:" if self.rank == Rank.LIKELY else "",
            problem.general_cause,
            self.rule.caveat,
            f'The log says{f" ({times})" if self.count > 1 else ""}: "{self.quoted}"',
        )
        usable = fix and (self.name or "{}" not in fix)
        return Finding(
            problem.code,
            problem.category,
            _SEVERITY[self.rank],
            " ".join(filter(None, parts)),
            fix.replace("{}", self.name) if usable else problem.general_fix,
            f"{where}:{self.line}",
        )


@dataclass(frozen=True, slots=True)
class UnknownError:
    """An error that no rule matches. `raised` tells an exception from a mere error line."""

    raised: bool
    line: int
    quoted: str
    raised_in: str


@dataclass(slots=True)
class LogScanner:
    """Collects what the blocks of one log show."""

    occurrences: dict[tuple[str, Rank], Occurrence] = field(default_factory=dict)
    last_error: UnknownError | None = None

    @property
    def has_cause(self) -> bool:
        return any(rank <= Rank.LIKELY for _, rank in self.occurrences)

    def scan(self, block: LogBlock) -> None:
        claimed = bytearray(len(block.text) + 1)
        kept = []
        matches = [*_moorage_findings(block), *_rule_matches(block)]
        for match in sorted(matches, key=lambda each: (each.rule.rank, -each.specificity)):
            if claimed.find(1, match.start, match.end) < 0:
                claimed[match.start : match.end] = b"\1" * (match.end - match.start)
                kept.append(match)
        counted = set()
        for match in sorted(kept, key=lambda each: (each.rank, each.start)):
            line = match.rule.code, block.line_start(match.start)
            if match.start < block.overlap_start and line not in counted:
                counted.add(line)
                self._count(block, match)
        self._keep_last_error(block, claimed)

    def guess_from_traceback(self) -> None:
        """Blame the file that raised the last exception. The longest part of its path decides."""
        if (error := self.last_error) is None:
            return
        guesses = {
            part: Occurrence(rule, rule.rank, error.line, error.quoted)
            for rule in log_rules()
            for part in rule.raised_in
            if part in error.raised_in
        }
        if guesses:
            guess = guesses[max(guesses, key=len)]
            self.occurrences[guess.rule.code, guess.rank] = guess

    def _count(self, block: LogBlock, match: RuleMatch) -> None:
        if known := self.occurrences.get((match.rule.code, match.rank)):
            known.count += 1
            return
        line, quoted = block.line_number(match.start), quote(block, match.start, match.end - 1)
        self.occurrences[match.rule.code, match.rank] = Occurrence(
            match.rule, match.rank, line, quoted, redact(match.name)
        )

    def _keep_last_error(self, block: LogBlock, claimed: bytearray) -> None:
        errors = deque(_ERROR_LINE.finditer(block.text, 0, block.overlap_start), maxlen=20)
        for at in (error.start() for error in reversed(errors)):
            start, end = block.line_start(at), block.line_end(at)
            if claimed.find(1, start, end) >= 0 or _SOURCE_CODE.search(block.text[start:at]):
                continue
            text = without_prefix(block.text[start:end])
            raised = bool(_RAISED.search(text)) and not _RERAISED.search(text)
            line, last = block.line_number(at), self.last_error
            if last is None or (raised, line) > (last.raised, last.line):
                body = _RESPONSE_BODY.match(block.text, at)
                quoted = quote(block, at, body.end() if body else at)
                path = _innermost_frame(block, at) if raised else ""
                self.last_error = UnknownError(raised, line, quoted, path)
            if raised:
                return


def explain_log(file: IO[bytes], where: str) -> list[Finding]:
    """List the causes in the order in which they happened, then guesses, warnings and symptoms."""
    scanner = scan_log(file)
    best: dict[str, Occurrence] = {}
    for occurrence in sorted(scanner.occurrences.values(), key=lambda each: each.rank):
        best.setdefault(occurrence.rule.code, occurrence)
    findings = [occurrence.finding(where) for occurrence in best.values()]
    error = scanner.last_error
    # A warning beside an exception that is not understood must not pass for its cause.
    if error and (not findings or (error.raised and not scanner.has_cause)):
        last = f'Its last error is: "{error.quoted}"'
        findings.insert(0, NOT_RECOGNISED.finding(f"{where}:{error.line}", last=last))
    return findings or [NOT_RECOGNISED.finding(last="It shows no exception.")]


def scan_log(file: IO[bytes]) -> LogScanner:
    scanner = LogScanner()
    for block in read_blocks(file):
        scanner.scan(block)
    if not scanner.has_cause:
        # The end of the log may have been copied from a terminal that wrapped its lines.
        unwrapped = LogScanner()
        unwrapped.scan(block.unwrapped())
        if unwrapped.has_cause:
            return unwrapped
        scanner.guess_from_traceback()
    return scanner


def _moorage_findings(block: LogBlock) -> Iterator[RuleMatch]:
    """Each of Moorage's own findings claims its whole line, which may quote another message."""
    for found in deque(_MOORAGE_FINDING.finditer(block.text), maxlen=MAX_MATCHES):
        if (code := found[1].decode()) in by_code():
            rank = Rank.CAUSE if block.text.endswith(b"error", 0, found.start()) else Rank.WARNING
            end = block.line_end(found.end())
            yield RuleMatch(LogRule(code), rank, found.start(), end, specificity=1000)


def _rule_matches(block: LogBlock) -> Iterator[RuleMatch]:
    normalised = normalise(block.text) + b" "
    words = set(normalised.split())
    for rule in log_rules():
        for found in rule.search(block.text) if rule.search else ():
            yield RuleMatch(rule, rule.rank, *found.span(), 2, _name(block, found))
        for pattern in rule.patterns:
            for found in pattern.finditer(normalised) if pattern.words <= words else ():
                before = block.text[block.line_start(found.start()) : found.start()]
                if _SOURCE_CODE.search(before) or _HARMLESS.search(before):
                    continue
                warned = b"WARN" in before.upper() and _WARNING.search(without_prefix(before))
                rank = max(rule.rank, Rank.WARNING) if warned else rule.rank
                specificity, name = len(pattern.words), _name(block, found)
                yield RuleMatch(rule, rank, *found.span(), specificity, name)


def _name(block: LogBlock, found: re.Match[bytes]) -> str:
    """Read the name from the text itself, since normalising drops its case and punctuation."""
    name = _NAME.match(block.text, found.start("name")) if found.lastgroup else None
    return name[0].decode() if name else ""


def _innermost_frame(block: LogBlock, raised_at: int) -> str:
    above = block.text[max(raised_at - _TRACEBACK_BYTES, 0) : raised_at]
    paths = (re.sub(rb"\\+", b"/", path) for path in reversed(_FRAME.findall(above)))
    return next((path for path in paths if not path.endswith(_TORCH_MODULE)), b"").decode("latin-1")
