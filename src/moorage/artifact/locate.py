"""From the name that a user typed to a snapshot of the model, or to its files on this machine."""

import re
from pathlib import Path

from moorage.artifact.archive import OnUnpack
from moorage.artifact.layout import ARCHIVE_SUFFIXES, CONFIG_NAMES
from moorage.artifact.local import PART_SUFFIXES, fetch_local, local_snapshot
from moorage.artifact.s3 import fetch_from_s3, s3_snapshot
from moorage.artifact.snapshot import Snapshot
from moorage.catalog.problems.files import FILE_UNREADABLE, NOT_A_MODEL
from moorage.catalog.problems.loading import INVALID_OPTION
from moorage.core.wording import cause, some

_HUB_ID = re.compile(r"(?!.*(--|\.\.))\w[\w.-]{0,95}(/\w[\w.-]{0,95})?(?<![.-])", re.ASCII)
_HUB_PAGE = "https://huggingface.co/"


def take_snapshot(name: str, revision: str | None) -> Snapshot:
    """Reads texts and headers where they lie, and downloads no weights."""
    name = name.removeprefix(_HUB_PAGE)
    try:
        if is_hub_id(name):
            from moorage.artifact.hub import hub_snapshot

            return hub_snapshot(name, revision)
        return s3_snapshot(name) if name.startswith("s3://") else local_snapshot(name)
    except OSError as error:
        raise FILE_UNREADABLE.error(name, cause=cause(error)) from error


def fetch(
    name: str,
    revision: str | None = None,
    *,
    code: bool = False,
    on_unpack: OnUnpack = lambda _: None,
) -> Path:
    """A folder or a GGUF file, downloaded or unpacked. With `code`, Python files come too."""
    name = name.removeprefix(_HUB_PAGE)
    try:
        if is_hub_id(name):
            from moorage.artifact.hub import fetch_from_hub

            return fetch_from_hub(name, revision, code=code)
        if revision:
            raise INVALID_OPTION.error(
                option="--revision", reason=f"{name} is not a Hub model.", hint="Leave it out."
            )
        if name.startswith("s3://"):
            return fetch_from_s3(name, on_unpack, code=code)
        return fetch_local(name, on_unpack)
    except OSError as error:
        raise FILE_UNREADABLE.error(name, cause=cause(error)) from error


def is_hub_id(name: str) -> bool:
    """A local path wins over a Hub model of the same name."""
    name = name.removeprefix(_HUB_PAGE)
    repo = name.partition(":")[0] if "://" not in name else name
    file_like = repo.lower().endswith((*ARCHIVE_SUFFIXES, ".gguf", ".zip", *PART_SUFFIXES))
    return bool(_HUB_ID.fullmatch(repo)) and not file_like and not Path(name).exists()


def model_name(given: str) -> str:
    """A Hub id as it is; else the last part of the path, which tells nothing of the machine."""
    if is_hub_id(given):
        return given
    return (
        re.sub(r"\.(tar\.gz|tgz|tar)$|(-\d+-of-\d+)?\.gguf$", "", Path(given).absolute().name)
        or "model"
    )


def model_root(folder: Path, shown_as: str) -> Path:
    """The folder itself, or the one folder inside it that wraps a model."""
    if folder.is_file():
        raise NOT_A_MODEL.error(
            found=f"{shown_as} is a GGUF file, and cannot be combined with a transformers model.",
            hint="Use the same format for the model and its adapters.",
        )
    if any((folder / name).is_file() for name in CONFIG_NAMES):
        return folder
    for depth in range(1, 6):
        found = {p.parent for name in CONFIG_NAMES for p in folder.glob("*/" * depth + name)}
        if depth == 1 and len(found) == 1:
            return found.pop()
        if found:
            places = some(sorted(path.relative_to(folder) for path in found))
            raise NOT_A_MODEL.error(
                found=f"{shown_as} has no model at its top. Further down are: {places}.",
                hint="Name the folder of the one model that you mean, or pack its files at the "
                "top of the archive: tar -czhf model.tar.gz -C MODEL_FOLDER .",
            )
    contents = some(sorted(path.name for path in folder.iterdir())) or "nothing"
    raise NOT_A_MODEL.error(
        found=f"{shown_as} has no config.json or adapter_config.json. It holds {contents}.",
        hint="Name a folder that save_pretrained wrote.",
    )
