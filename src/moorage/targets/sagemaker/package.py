"""A package for SageMaker: the model at its top, and two ways into Moorage beside it."""

from dataclasses import replace
from pathlib import Path

from moorage.artifact.package import RUNTIME
from moorage.targets.packing import requirements
from moorage.targets.packing.contents import Files, PackageContents, own_code, under
from moorage.targets.packing.requirements import PYTHON

_HERE = Path(__file__).parent
_ENTRY = "entry/sagemaker_huggingface_inference_toolkit"
_REQUIREMENTS = "code/requirements.txt"
# The image's own stay: torch matches its CUDA, and its compiled packages match its NumPy.
_SUPPLIED = ("torch", "numpy")


def build_package(model: PackageContents, scratch: Path, *, bundle_wheels: bool) -> PackageContents:
    files, manifest = dict(model.files), model.manifest
    pins = requirements.package_requirements(manifest)
    runtime: Files = {
        f"{_ENTRY}/__init__.py": b"",
        f"{_ENTRY}/serving.py": _HERE / "bootstrap.py",
        "requirements.txt": requirements.as_file(pins),
        **under("site-packages", own_code()),
    }
    if not manifest.has_script:
        files["code/inference.py"] = _HERE / "fallback.py"
    to_bundle = [(requirements.as_file(pins), scratch)]
    if isinstance(written := files.get(_REQUIREMENTS), Path):
        locked = requirements.lock(written, pins, _SUPPLIED, scratch)
        sourced = requirements.with_sources(locked, written)
        to_bundle.append((sourced, written.parent))
        bundled = requirements.from_folder(locked, f"../{RUNTIME}/wheels")
        files[_REQUIREMENTS] = bundled if bundle_wheels else sourced
        repair = f"Locked {_REQUIREMENTS} for Python {PYTHON}, but for torch and NumPy."
        manifest = replace(manifest, repairs=(*manifest.repairs, repair))
    for content, beside in to_bundle if bundle_wheels else ():
        runtime |= requirements.download_wheels(content, beside, scratch)
    return PackageContents(files | under(RUNTIME, runtime), manifest)
