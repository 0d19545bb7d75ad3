"""What the names of a model's files tell: where it lies, and which of them are worth reading."""

import posixpath
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import PurePosixPath

from moorage.catalog.problems.files import NOT_A_MODEL
from moorage.catalog.problems.gguf import GGUF_NOT_CHOSEN
from moorage.core.findings import MoorageError
from moorage.core.wording import some

# A folder with one of these holds a model or an adapter.
CONFIG_NAMES = ("config.json", "adapter_config.json")
# These are in the order in which transformers and PEFT look for them.
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".ckpt", ".h5", ".onnx")
ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")

_CHECKPOINT = re.compile(r".*\.safetensors|(pytorch|adapter)_model.*\.bin")
_TEXT_SUFFIXES = {".json", ".txt", ".model", ".jinja", ".spm", ".tiktoken", ".codes", ".bpe"}
_USED_FOLDERS = re.compile(r"additional_chat_templates|\d+_[A-Za-z]+")
_SHARD = r"(-\d+-of-\d+)?"
# A model's formats and an adapter's, each in order of preference. Only the first found is fetched.
_WEIGHT_FORMATS = (
    (
        re.compile(rf"model(\.safetensors)?{_SHARD}\.safetensors(\.index\.json)?"),
        re.compile(rf"pytorch_model{_SHARD}\.bin(\.index\.json)?"),
    ),
    tuple(re.compile(re.escape(name)) for name in ADAPTER_WEIGHTS),
)
# This is the quantisation that llama.cpp itself takes from a repository.
_DEFAULT_QUANTISATION = "Q4_K_M"
_GGUF_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
# With no more GGUF files than this, the header of each is read.
_FEW_GGUFS = 4


def escapes(name: str) -> bool:
    """Whether a relative name would land outside the folder that it is written into."""
    return posixpath.normpath(name).split("/")[0] in ("", "..")


def is_checkpoint(name: str) -> bool:
    """Whether this is a safetensors file, or a pickle that transformers or PEFT wrote."""
    return bool(_CHECKPOINT.fullmatch(posixpath.basename(name)))


def has_script(names: Iterable[str]) -> bool:
    return any(name.startswith("code/") and name.endswith(".py") for name in names)


def root_of(names: Collection[str]) -> str:
    """The folder of the model among these files: the top if it has a config, else the likeliest."""
    if any(config in names for config in CONFIG_NAMES):
        return ""
    parts = (name.rpartition("/") for name in names)
    folders = {folder + slash for folder, slash, leaf in parts if leaf in CONFIG_NAMES}

    def rank(folder: str) -> tuple[bool, int, str]:
        weighted = any(folder + name in names for name in (*MODEL_WEIGHTS, *ADAPTER_WEIGHTS))
        return not weighted, folder.count("/"), folder

    return min(folders, key=rank, default="")


def needed_files(names: Iterable[str], *, code: bool) -> list[str]:
    """Configs, tokenizers and one copy of the weights: no other formats, no training state."""
    folders: dict[PurePosixPath, list[PurePosixPath]] = {}
    for path in map(PurePosixPath, names):
        if len(path.parts) == 1 or _USED_FOLDERS.fullmatch(str(path.parent)):
            folders.setdefault(path.parent, []).append(path)

    suffixes = _TEXT_SUFFIXES | ({".py"} if code else set())
    needed = []
    for paths in folders.values():
        needed += [p for p in paths if p.suffix in suffixes and not p.name.endswith(".index.json")]
        for formats in _WEIGHT_FORMATS:
            present = ([p for p in paths if pattern.fullmatch(p.name)] for pattern in formats)
            needed += next(filter(None, present), [])
    return sorted(map(str, needed))


def files_to_download(names: list[str], source: str, hint: str, *, code: bool) -> list[str]:
    """The `needed_files` of a remote model. Raises with `hint` if these names are no model's."""
    needed = needed_files(names, code=code)
    if not any(config in needed for config in CONFIG_NAMES):
        found = f"{source} has no config.json or adapter_config.json, only {some(names)}."
        raise NOT_A_MODEL.error(found=found, hint=hint)
    return needed


def unused_weights(names: Collection[str], root: str | None = None) -> set[str]:
    """Weights that nothing will load: second copies, checkpoints and other quantisations."""
    root = root or root_of(names)
    below = [name.removeprefix(root) for name in names if name.startswith(root)]
    used = {root + name for name in needed_files(below, code=False)}
    if any(f"{root}{name}" in names for name in MODEL_WEIGHTS if name.endswith(".json")):
        # An index may call its shards anything.
        used |= {root + name for name in below if re.fullmatch(r"[^/]*\d\.safetensors", name)}
    ggufs = list(filter(is_gguf, names))
    if len(ggufs) <= _FEW_GGUFS:
        used |= {*ggufs}
    with suppress(MoorageError):
        used |= {*needed_ggufs(ggufs, choose_gguf(ggufs, None, "", ""))}
    return {*filter(is_checkpoint, names), *ggufs} - used


def is_gguf(name: str) -> bool:
    # macOS leaves a ._ file beside each one that it copies.
    return name.lower().endswith(".gguf") and not name.rpartition("/")[2].startswith("._")


def is_gguf_model(names: list[str]) -> bool:
    """Whether the only weights among these files are GGUF."""
    weights = (
        name for name in needed_files(names, code=False) if name.endswith((".safetensors", ".bin"))
    )
    return any(map(is_gguf, names)) and not any(weights)


def parts_of(name: str) -> list[str]:
    """Every file of the model that `name` is a part of, the first one first."""
    if not (match := _GGUF_PART.fullmatch(name)):
        return [name]
    stem, _, total, suffix = match.groups()
    return [f"{stem}-{n:05}-of-{total}{suffix}" for n in range(1, int(total) + 1)] or [name]


def projectors(names: Iterable[str]) -> list[str]:
    """The vision projectors, with float16 first: more bits gain nothing, and fewer are lossy."""
    found = (name for name in names if is_gguf(name) and "mmproj" in name.lower())
    return sorted(found, key=lambda name: (not re.search("(?<!b)f16", name.lower()), name))


def choose_gguf(names: Iterable[str], wanted: str | None, source: str, naming: str) -> str:
    """The first part of the model that is `wanted`, which is a quantisation or a file's name.

    `naming` shows how the user would name a file of `source`, with `{}` in place of the file.
    """
    files = sorted(filter(is_gguf, names))
    if wanted in files:
        return parts_of(wanted)[0]
    others = {*projectors(files), *(name for name in files if "imatrix" in name.lower()[-14:])}
    models = sorted({parts_of(name)[0] for name in files if name not in others or len(files) == 1})
    if not wanted and len(models) == 1:
        return models[0]
    # Q6_K must not match Q6_K_L, nor F16 BF16.
    tag = re.compile(
        rf"(^|[-._/]){re.escape(wanted or _DEFAULT_QUANTISATION)}([-./]|$)", re.IGNORECASE
    )
    matching = [name for name in models if tag.search(name)]
    if len(matching) == 1 or (wanted and matching):
        return min(matching, key=len)
    lack = f"no '{wanted}' among its GGUF files" if wanted else "several GGUF models, or none"
    raise GGUF_NOT_CHOSEN.error(
        found=f"{source} has {lack}: {some(models or files, 30) or 'there are none'}.",
        hint=f"Name one: {naming.replace('{}', next(iter(models), 'FILE.gguf'))}",
    )


def needed_ggufs(names: list[str], chosen: str) -> list[str]:
    return [name for name in (*parts_of(chosen), *projectors(names)[:1]) if name in names]
