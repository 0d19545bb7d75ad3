"""How much of the context a prompt and its answer may take, for any engine."""

from moorage.catalog.problems.payload import CONTEXT_EXCEEDED, INPUT_TOO_LONG
from moorage.core.requests import Generate


def refuse_huge(text: str, longest_token: int, context: int) -> None:
    """Tokenising megabytes takes seconds; a text this long cannot fit, however it is split."""
    if len(text) > longest_token * context:
        raise too_long(f"more than {len(text) // longest_token}", context)


def too_long(tokens: object, context: int, new_tokens: int | None = None) -> Exception:
    hint = 'Shorten it, or have /invocations cut it with "parameters": {"truncation": true}.'
    if new_tokens:
        hint = f"Shorten the input, or ask for at most {context - int(str(tokens))} new tokens."
    answer = f" and {new_tokens} new ones are asked for" if new_tokens else ""
    return CONTEXT_EXCEEDED.error(tokens=tokens, answer=answer, context=context, hint=hint)


def require_max_input(tokens: int, max_input: int | None) -> None:
    if max_input and tokens > max_input:
        raise INPUT_TOO_LONG.error(tokens=tokens, limit=max_input)


def cut_to_fit(ids: list[int], request: Generate, context: int, opening: list[int]) -> list[int]:
    """Truncate a decoder's prompt if the request allows it, keeping `opening` and the end."""
    if request.truncate:
        answer = request.sampling.max_new_tokens or request.default_new_tokens or 1
        room = context - min(answer, context // 2)
        most = room if request.truncate is True else min(room, request.truncate)
        kept = opening if ids[: len(opening)] == opening and most > len(opening) else []
        ids = ids if len(ids) <= most else kept + ids[len(kept) - most :]
    if len(ids) >= context:
        raise too_long(len(ids), context)
    return ids
