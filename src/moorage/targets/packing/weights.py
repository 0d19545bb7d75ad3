"""Weights that a package gets in another form than the source's: converted, or merged."""

import hashlib
import json
import logging
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from moorage.artifact import lora
from moorage.artifact.configs import read_json
from moorage.artifact.model import Adapter
from moorage.artifact.package import is_intact, read_manifest, sha256_of
from moorage.core.findings import Finding, MoorageError
from moorage.planning.plan import Plan
from moorage.targets.packing.contents import Files, files_in
from moorage.worker.children import kill_group, spawn
from moorage.worker.deaths import explain_exit

_WEIGHTS = re.compile(
    r"model[^/]*\.safetensors(\.index\.json)?|pytorch_model[^/]*\.bin(\.index\.json)?"
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Derived:
    files: Files
    origin: str | None = None
    names: tuple[str, ...] = ()
    merged: bool = False
    # Why the adapter could not be merged.
    refusal: str | None = None
    repairs: tuple[str, ...] = ()


def unmergeable_reason(plan: Plan) -> str | None:
    """None if the one adapter may be merged, as far as configs tell."""
    model = plan.model
    if len(model.adapters) != 1 or not model.default_adapter:
        return "requests choose it by name"
    if plan.options.quantize or "quantization_config" in model.config:
        return "quantising would round a merged adapter away"
    adapter = model.adapters[0]
    if reason := lora.unmergeable_reason(adapter.config, None):
        return reason
    if (adapter.folder / "tokenizer_config.json").is_file() and _templated(
        model.folder
    ) > _templated(adapter.folder):
        return "its tokenizer takes the chat template from the base's"
    return None


def _templated(folder: Path) -> bool:
    return any(folder.glob("chat_template.*")) or bool(
        read_json(folder / "tokenizer_config.json").get("chat_template")
    )


@dataclass(frozen=True, slots=True)
class Weights:
    scratch: Path
    # The package that is about to be replaced, whose weights may be the very same.
    earlier: Path

    def derive(self, files: Files, adapter: Adapter | None) -> Derived:
        own = {
            n: path for n, path in files.items() if isinstance(path, Path) and _WEIGHTS.fullmatch(n)
        }
        pickled = any(name.endswith(".bin") for name in own)
        if not pickled and not adapter:
            return Derived(files)
        shards = [path for name, path in sorted(own.items()) if not name.endswith(".json")]
        tuned = adapter.weights if adapter else None
        inputs = [*map(sha256_of, [*shards, *filter(None, [tuned])]), adapter and adapter.config]
        origin = hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()
        refusal, made = None, self._made_before(origin, wants_merge=bool(adapter))
        if made is None:
            config = files["config.json"]
            tied = isinstance(config, Path) and read_json(config).get("tie_word_embeddings", True)
            job = {
                "shards": shards,
                "adapter": tuned,
                "config": adapter and adapter.config,
                "tied": tied,
            }
            refusal, made = self._convert(job), files_in(self.scratch / "weights")
        if not made:
            return Derived(files, refusal=refusal)
        merged = bool(adapter and not refusal)
        repairs = ["Converted the pickled weights to safetensors."] * pickled
        repairs += (
            [f"Merged the adapter {adapter.name} into the weights."] if adapter and merged else []
        )
        others = {name: source for name, source in files.items() if name not in own}
        return Derived(others | made, origin, tuple(made), merged, refusal, tuple(repairs))

    def _made_before(self, origin: str, *, wants_merge: bool) -> dict[str, Path] | None:
        manifest = read_manifest(self.earlier) if self.earlier.is_dir() else None
        if not manifest or (manifest.derived_from, manifest.merged) != (origin, wants_merge):
            return None
        folder = Path(manifest.model)
        stored = {name: manifest.files.get((folder / name).as_posix()) for name in manifest.derived}
        made = {name: self.earlier / folder / name for name in stored}
        intact = (entry and is_intact(made[n], entry, thorough=True) for n, entry in stored.items())
        return made if all(intact) else None

    def _convert(self, job: dict[str, object]) -> str | None:
        """In a process of its own, which alone imports torch and may run out of memory."""
        log.info("Writing the weights anew, one shard at a time")
        (folder := self.scratch / "weights").mkdir()
        command = [sys.executable, "-P", "-m", "moorage.targets.packing.convert"]
        process = spawn(
            [*command, json.dumps(job | {"out": folder}, default=str)], stdout=subprocess.PIPE
        )
        try:
            output = process.communicate()[0]
        finally:
            kill_group(process)
        if process.returncode:
            raise MoorageError(explain_exit(process.returncode))
        result = json.loads(output.splitlines()[-1])
        if "finding" in result:
            raise MoorageError(Finding(**result["finding"]))
        refusal: str | None = result["refusal"]
        return refusal
