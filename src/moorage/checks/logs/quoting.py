"""Show a line of a log without its prefixes and its secrets."""

import re

from moorage.checks.logs.blocks import Block
from moorage.core.wording import shorten

_LEAD = 140
_PREFIX = re.compile(
    r"""(?: .*?(?:WorkerLifeCycle\ -|MODEL_LOG\ -|-std(?:out|err):)
          | [\s:\d,]*"message":\ ?"
          | "?\[?\d{4}[-/]\d\d[-/]\d\d[T\ ][\d:.,]+(?:Z|\ ?[+-]\d\d:?\d\d)?\]?"?,?"?
          | \d{13},"?
          | \[(?:\d+|[a-z0-9]{5,10})\]
          | [\s│|]+
        )*+""",
    re.VERBOSE,
)
_SECRETS = re.compile(
    r"""\b(?:hf_|dapi|gh[pousr]_|github_pat_|sk-|AKIA|ASIA)(?=[\w-]*[A-Z\d])[\w-]{16,}
      | \beyJ[\w.-]{20,}
      | (?P<kept>
            (?i:\b(?:bearer|basic)\ )(?=[\w.~+/=-]{12})
          | (?i:(?:[_-]token|secret|password|api[_-]?key|access[_-]key|signature|credential|\bsig)
               ["']?\ ?[=:]\ ?["']?)(?=[\w.~+/=%-]{8})
          | (?i:\btoken=["']?)
        )[^\s"'&,)]+
      | (?P<scheme>://)[^\s/"]+(?=@)""",
    re.VERBOSE,
)


def redact(text: str) -> str:
    return _SECRETS.sub(r"\g<kept>\g<scheme>[redacted]", text)


def without_prefix(line: bytes) -> str:
    return _PREFIX.sub("", line.decode(errors="replace"), count=1)


def quote(block: Block, start: int, end: int) -> str:
    """The lines from `start` to `end`; of many, the first and the last."""
    first = block.line_start(start)
    lines = re.split(rb"[\n\v]", block.text[first : block.line_end(end)])
    shown = lines if len(lines) <= 3 else [lines[0], b"...", lines[-1]]
    # Secrets go before anything is cut, since half of one would not be recognised.
    text = " ".join(redact(" ".join(map(without_prefix, shown))).split())
    lead = len(redact(without_prefix(block.text[first:start])))
    if lead > _LEAD:
        text = "..." + text[lead - _LEAD // 2 :]
    return shorten(text.removesuffix('",').rstrip(" │"), 400)
