"""Store what a release wrote as small text files, and rebuild it for a test."""

import hashlib
import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

from compatibility import models

import moorage

RELEASES = Path(__file__).with_name("releases")

# The copy of Moorage that every package carries.
_OWN_SOURCE = re.compile(r"code/moorage[/-]|moorage-runtime/(site-packages|entry)/")
# Moorage's hooks for the stock toolkit. This file is stored in their place, to show that a later
# release does not take them for the user's script.
_HOOKS, _HOOKS_STUB = "code/inference.py", b'raise AssertionError("The hooks were imported.")\n'
# Added to each stored name, so that no formatter or dependency updater touches the file.
_SUFFIX = ".stored"

# Each option differs from its default, so that a test can see whether the package's is used.
_PACK_OPTIONS = {
    "task": "text-generation",
    "max_context": 128,
    "max_batch": 3,
    "cache_memory": "16MB",
}
# For each target, the model and the options that differ.
PACKAGES = {
    "sagemaker": ("alphabet", {"engine": "transformers", "dtype": "float32"}),
    "databricks": ("alphabet.gguf", {"engine": "llama.cpp"}),
}

# The second row is skipped, and the third fails, as it is longer than the context.
TABLE = ["abc", "", "x" * 300, "Grüße, {m", "wx", "k", "pq"]
FINISHED_ROWS = 4
BATCH_OPTIONS = {"system": "Go on.", "max_new_tokens": 3, "seed": 7, "max_context": 128}
# The model and options of each journal. A file and a folder are identified differently.
JOURNALS = {
    "gguf": ("alphabet.gguf", {"engine": "llama.cpp", "parameters": {"stop": ["z"]}}),
    "folder": ("alphabet", {"engine": "transformers", "dtype": "float32"}),
}


def _generated():
    return {hashlib.sha256(content).hexdigest(): content for content in models.files().values()}


def pack(folder, target):
    """The call whose package is stored. `folder` holds the generated models."""
    model, options = PACKAGES[target]
    if model == "alphabet":
        options = options | {"adapter": {"tuned": folder / "lora"}, "keep_adapters": True}
    output = folder / target
    return moorage.pack(
        folder / model, target=target, output=output, **_PACK_OPTIONS, **options
    ).path


def read_manifest(folder):
    return json.loads((folder / f"moorage.json{_SUFFIX}").read_bytes())


def store_package(package, folder):
    """Store all but the generated model and Moorage's source, which also leaves the manifest."""
    manifest, generated = json.loads((package / "moorage.json").read_text()), _generated()
    listed = manifest["files"] = {
        name: entry for name, entry in manifest["files"].items() if not _OWN_SOURCE.match(name)
    }
    kept = [name for name, entry in listed.items() if entry["sha256"] not in generated]
    contents = {name: (package / name).read_bytes() for name in kept}
    if _HOOKS in contents:
        contents[_HOOKS] = _HOOKS_STUB
        digest = hashlib.sha256(_HOOKS_STUB).hexdigest()
        listed[_HOOKS] = {"size": len(_HOOKS_STUB), "sha256": digest}
    contents["moorage.json"] = json.dumps(manifest, indent=2).encode() + b"\n"
    models.write(folder, {name + _SUFFIX: content for name, content in contents.items()})


def restore_package(folder, package):
    manifest = (folder / f"moorage.json{_SUFFIX}").read_bytes()
    contents, generated = {"moorage.json": manifest}, _generated()
    for name, entry in json.loads(manifest)["files"].items():
        contents[name] = generated.get(entry["sha256"]) or (folder / (name + _SUFFIX)).read_bytes()
        assert hashlib.sha256(contents[name]).hexdigest() == entry["sha256"], name
    # MLflow needs the folder. As it is empty, the installed Moorage loads the model.
    (package / "code").mkdir(parents=True)
    return models.write(package, contents)


def run_batch(folder, kind, **options):
    """The call whose journal is stored. `folder` holds the generated models."""
    lines = ["id,text", *(f'{number},"{text}"' for number, text in enumerate(TABLE, 1))]
    (folder / "in.csv").write_text("\n".join(lines) + "\n", "utf-8")
    model, own = JOURNALS[kind]
    options = BATCH_OPTIONS | own | options | {"output": folder / f"{kind}.csv", "concurrency": 1}
    return moorage.batch(folder / model, folder / "in.csv", "Continue {text}", **options)


def store_journal(journal, dump):
    with closing(sqlite3.connect(journal)) as database:
        lines = [
            f"PRAGMA {name} = {database.execute(f'PRAGMA {name}').fetchone()[0]};"
            for name in ("application_id", "user_version", "journal_mode")
        ]
        dump.write_text("\n".join([*lines, *database.iterdump(), ""]), "utf-8")


def restore_journal(dump, journal):
    with closing(sqlite3.connect(journal)) as database:
        database.executescript(dump.read_text("utf-8"))
