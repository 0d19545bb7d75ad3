"""Add the draft model of a plan to a package."""

from dataclasses import replace

from moorage.artifact.layout import needed_files
from moorage.artifact.package import DRAFT, MANIFEST
from moorage.planning.plan import GgufPlan, Plan
from moorage.targets.packing.contents import LICENCE, Files, PackageContents, files_in, under


def with_draft(contents: PackageContents, draft: Plan | GgufPlan) -> PackageContents:
    files: Files
    if isinstance(draft, GgufPlan):
        # An Ollama blob has no suffix, so it is renamed.
        files = {p.name if p.suffix == ".gguf" else "draft.gguf": p for p in draft.model.parts}
        folder, path = DRAFT, f"{DRAFT}/{next(iter(files))}"
    else:
        present = files_in(draft.model.folder)
        needed = needed_files(present, code=draft.options.trust_remote_code)
        wanted = (name for name in present if name in needed or LICENCE.fullmatch(name))
        files = {name: present[name] for name in wanted if name != MANIFEST}
        # A server calls a model by its folder's name.
        folder = path = f"{DRAFT}/{draft.model.name.rpartition('/')[2].lstrip('.') or 'draft'}"
    manifest = replace(contents.manifest, draft=path)
    return PackageContents(contents.files | under(folder, files), manifest)
