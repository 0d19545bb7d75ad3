"""See a package that `pack` made as the model that is in it."""

import json
from dataclasses import replace
from pathlib import Path

from moorage.artifact.package import MANIFEST, MLFLOW_REWRITES, RUNTIME, parse_manifest
from moorage.artifact.snapshot import Snapshot
from moorage.catalog.problems.packages import DAMAGED_PACKAGE
from moorage.checks.context import CheckContext
from moorage.core.findings import MoorageError
from moorage.core.wording import some


def open_package(snapshot: Snapshot, context: CheckContext) -> Snapshot:
    """Without Moorage's own files. What the package settles becomes part of `context`."""
    where = snapshot.where(MANIFEST)
    try:
        manifest = parse_manifest(dict(json.loads(snapshot.files[MANIFEST].content or b"")), where)
    except (ValueError, TypeError):
        context.findings.append(DAMAGED_PACKAGE.finding(where, detail=f"{MANIFEST} is not JSON"))
        return snapshot
    except MoorageError as error:
        context.findings.append(error.finding)
        return snapshot
    data = "data/" if manifest.target == "databricks" else ""
    own = (f"{RUNTIME}/", "adapters/", *(() if manifest.has_script else ("code/",)))
    sizes = {name: entry.size for name, entry in snapshot.files.items()}
    listed = [(n, stored) for n, stored in manifest.files.items() if n not in MLFLOW_REWRITES]
    # Of a remote package, only the model's own files are listed.
    wrong = [
        n
        for n, stored in listed
        if sizes.get(n, stored.size if n.startswith(("code/", *own)) else -1) != stored.size
    ]
    if wrong:
        detail = f"these are missing or changed: {some(wrong)}"
        context.findings.append(DAMAGED_PACKAGE.finding(where, detail=detail))
    applied = manifest.applied(Path(), context.options)
    context.options = replace(
        applied, adapter=context.options.adapter, mmproj=context.options.mmproj
    )
    deployment = context.deployment
    deployment.target = deployment.target or ("databricks" if data else "sagemaker")
    deployment.runtime = deployment.runtime or "moorage"
    inside = {n.removeprefix(data): e for n, e in snapshot.files.items() if n.startswith(data)}
    files = {n: entry for n, entry in inside.items() if n != MANIFEST and not n.startswith(own)}
    return replace(snapshot, source=snapshot.where(data.rstrip("/")), files=files)
