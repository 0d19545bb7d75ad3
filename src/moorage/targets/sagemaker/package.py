"""A package for SageMaker: the model at its top, and two ways into Moorage beside it."""

from dataclasses import replace
from pathlib import Path

from moorage.artifact.package import RUNTIME
from moorage.targets.packing import locks, sources
from moorage.targets.packing.contents import Files, PackageContents, files_in, own_code, under

_HERE = Path(__file__).parent
_ENTRY = "entry/sagemaker_huggingface_inference_toolkit"
_REQUIREMENTS = "code/requirements.txt"
# The image's own stay: torch matches its CUDA, and its compiled packages match its NumPy.
_SUPPLIED = ("torch", "numpy")


def build_package(model: PackageContents, scratch: Path, *, bundle_wheels: bool) -> PackageContents:
    files, manifest = dict(model.files), model.manifest
    versions = locks.pins(*locks.engine_groups(manifest))
    runtime: Files = {
        f"{_ENTRY}/__init__.py": b"",
        f"{_ENTRY}/serving.py": _HERE / "bootstrap.py",
        "requirements.txt": locks.as_lines(versions),
        **under("site-packages", own_code()),
    }
    if not manifest.has_script:
        files["code/inference.py"] = _HERE / "fallback.py"
    to_bundle = [(locks.as_lines(versions), scratch)]
    if isinstance(written := files.get(_REQUIREMENTS), Path):
        locked = locks.resolve(written, versions, _SUPPLIED, scratch)
        sourced = sources.with_sources(locked, written)
        to_bundle.append((sourced, written.parent))
        bundled = sources.from_folder(locked, f"../{RUNTIME}/wheels")
        files[_REQUIREMENTS] = bundled if bundle_wheels else sourced
        repair = f"Locked {_REQUIREMENTS} for Python {locks.PYTHON}, but for torch and NumPy."
        manifest = replace(manifest, repairs=(*manifest.repairs, repair))
    if bundle_wheels:
        # In a folder of its own, since pip looks for --find-links beside the list first.
        (listed := scratch / "listed" / "wheels.txt").parent.mkdir()
        for content, beside in to_bundle:
            listed.write_bytes(content)
            locks.download_wheels(listed, scratch / "wheels", beside)
        runtime |= under("wheels", dict(files_in(scratch / "wheels")))
    return PackageContents(files | under(RUNTIME, runtime), manifest)
