"""Which `checkpoint-N` an output folder of transformers' Trainer stands for."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moorage.artifact.layout import (
    ADAPTER_WEIGHTS,
    CONFIG_NAMES,
    MODEL_WEIGHTS,
    is_checkpoint,
    is_gguf,
    needed_files,
    unused_weights,
)

if TYPE_CHECKING:
    from moorage.artifact.snapshot import Entry

TRAINER_STATE = "trainer_state.json"
# The output folder may itself be wrapped in one folder, as it is in many archives.
_IN_CHECKPOINT = re.compile(r"(?P<folder>(?P<parent>([^/.][^/]*/)?)checkpoint-(?P<step>\d+)/).+")
_SHARD = re.compile(r".*-\d+-of-(\d+)\.\w+")


@dataclass(frozen=True, slots=True)
class Checkpoint:
    # The path from the top, ending in a slash.
    folder: str
    # Why it was chosen, as a clause for the log.
    reason: str

    def needed_files(self, names: Collection[str], *, code: bool) -> list[str]:
        needed = needed_files(_below(self.folder, names), code=code)
        return [self.folder + name for name in needed if name != TRAINER_STATE]


OnCheckpoint = Callable[[Checkpoint], object]


def best_checkpoint_in(state: bytes) -> bytes | None:
    """The name of the best checkpoint's folder, if any. None if the state is cut off."""
    try:
        best = json.loads(state).get("best_model_checkpoint")
    except (ValueError, AttributeError, RecursionError):
        return None
    # The path is the training machine's, which may have run Windows.
    path = best.replace("\\", "/").rstrip("/") if isinstance(best, str) else ""
    return path.rpartition("/")[2].encode(errors="replace")


def checkpoint_folders(names: Collection[str]) -> list[str]:
    """The checkpoints among these files, the latest first, unless there is a final model."""
    found = {match["folder"]: match for match in map(_IN_CHECKPOINT.fullmatch, names) if match}
    parents = {match["parent"] for match in found.values()}
    if len(parents) != 1 or any(is_gguf(name) and name.count("/") < 2 for name in names):
        return []
    (parent,) = parents
    beside = {name.partition("/")[0] + "/" for name in names if "/" in name} if parent else ()
    if any(_holds_model(folder, names) for folder in ("", *beside)):
        return []
    return sorted(found, key=lambda folder: (int(found[folder]["step"]), folder), reverse=True)


def choose_checkpoint(names: Collection[str], read: Callable[[str], "Entry"]) -> Checkpoint | None:
    """The best checkpoint, or else the latest that is whole. `read` is called for a few files."""
    folders = checkpoint_folders(names)
    states = (read(f + TRAINER_STATE).content for f in folders if f + TRAINER_STATE in names)
    state = next((each for each in states if each is not None), None)

    def is_whole(folder: str) -> bool:
        weights = [*filter(is_checkpoint, needed_files(_below(folder, names), code=False))]
        counts = {int(match[1]) for match in map(_SHARD.fullmatch, weights) if match}
        has_shards = all(count <= len(weights) for count in counts)
        if not (weights and has_shards and _holds_model(folder, names)):
            return False
        # Trainer writes its state last. Some people delete it from every checkpoint.
        file = folder + TRAINER_STATE
        if state is not None and (file not in names or read(file).content is None):
            return False
        return not any(read(folder + name).fault for name in weights)

    best = state.decode() if state else None
    named = next((folder for folder in folders if _name(folder) == best), None)
    # A state names only a checkpoint whose weights were written, so any damage there is reported.
    if named and _holds_model(named, names):
        return Checkpoint(named, f"{TRAINER_STATE} names it as the best")
    if not (latest := next(filter(is_whole, folders), None)):
        return None
    reason = "it is the latest"
    if latest != folders[0]:
        reason += f" that is whole ({_name(folders[0])} is incomplete)"
    reason += f", and the best, {best}, is not there" if best else ", and none is named as the best"
    return Checkpoint(latest, reason)


def unread_files(names: Collection[str], chosen: Checkpoint | None) -> set[str]:
    """What a snapshot need not open: unused weights, and the checkpoints that were not chosen."""
    states = {name for name in names if name.endswith(TRAINER_STATE)}
    if not chosen:
        return unused_weights(names) | states
    others = (n for n in names if _IN_CHECKPOINT.fullmatch(n) and not n.startswith(chosen.folder))
    return unused_weights(names, chosen.folder) | states | {*others}


def _holds_model(folder: str, names: Collection[str]) -> bool:
    kinds = zip(CONFIG_NAMES, (MODEL_WEIGHTS, ADAPTER_WEIGHTS), strict=True)
    return any(
        folder + config in names and any(folder + name in names for name in weights)
        for config, weights in kinds
    )


def _below(folder: str, names: Collection[str]) -> list[str]:
    return [name.removeprefix(folder) for name in names if name.startswith(folder)]


def _name(folder: str) -> str:
    return folder.rstrip("/").rpartition("/")[2]
