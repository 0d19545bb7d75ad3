"""Start a model under AWS's own toolkit and its Java server."""

import os
import shutil
from pathlib import Path

from packaging.version import Version

from moorage.catalog.containers import Container, toolkit_images
from moorage.checks.rules import NOT_CHECKED
from moorage.targets.rehearsal.environment import Listing, build
from moorage.targets.rehearsal.stage import Launch, Scene
from moorage.targets.sagemaker.rehearsal_image import ENTRY, REQUIREMENTS, libraries, supply_pins

TOOLKIT = "2.6.0"
# The images that the released toolkit runs on. It is the last one's own.
_OLDEST, _NEWEST = "4.28.1", "4.51.3"
_SERVER = ("multi-model-server==1.1.11", "sagemaker-inference==1.10.1", "setuptools<82")
_WORKERS = "SAGEMAKER_MODEL_SERVER_WORKERS"


def obstacle(scene: Scene, image: Container | None) -> str | None:
    """Why the real one cannot run."""
    if image and image.kind != "toolkit":
        return f"{image} cannot be rebuilt without Docker."
    if image and not Version(_OLDEST) <= Version(image.version) <= Version(_NEWEST):
        return f"the released toolkit runs on transformers {_OLDEST} to {_NEWEST}, not on {image}."
    if not scene.sandbox.tool:
        return "it binds every interface and scans all processes, so it needs private namespaces."
    return None if _java() else "it needs Java, which is not installed."


def launch_of(scene: Scene, named: Container | None) -> Launch:
    image, java = named or toolkit_images(_NEWEST)[-1], _java()
    assert java
    # It never imports its audio libraries, which are larger than all the rest.
    toolkit = Listing(
        f"sagemaker-huggingface-inference-toolkit=={TOOLKIT}", with_dependencies=False
    )
    listings = [libraries(image, *_SERVER), toolkit]
    if has_requirements := (scene.top / REQUIREMENTS).is_file():
        listings.append(Listing.read(scene.top / REQUIREMENTS, scene.top))
    environment = build(image.python, image.packages["torch"], listings)
    route_b = bool(scene.manifest and not scene.manifest.has_script)
    launch = Launch(
        f"the stock toolkit {TOOLKIT} on transformers {image.version}" + " (route B)" * route_b,
        environment,
        [environment.python, "-c", ENTRY, "serve"],
        {"JAVA_HOME": str(java)},
        [java],
        pings_early=True,
        fatal="Model server stopped",
        is_moorage=route_b,
    )
    if route_b:
        supply_pins(scene, launch)
    if has_requirements:
        (empty := scene.sandbox.scratch / "requirements.txt").touch()
        launch.replaced[REQUIREMENTS] = empty
        launch.differences.append(f"{REQUIREMENTS} was installed before the start was timed.")
    if not named:
        launch.differences.append(f"No --container was named, so {image} was taken.")
    elif image.version != _NEWEST:
        launch.differences.append(f"The toolkit is {TOOLKIT}, and {image} has an earlier one.")
    _count_workers(scene, launch)
    if scene.emulator and not route_b:
        reason = "the stock server starts its workers itself, so they ran on this machine's."
        hint = "Rehearse with --runtime moorage."
        launch.notes.append(NOT_CHECKED.finding(what="The other CPU", reason=reason, hint=hint))
    return launch


def _count_workers(scene: Scene, launch: Launch) -> None:
    given = str(scene.context.deployment.env.get(_WORKERS, ""))
    if given.isdecimal():
        launch.workers = int(given)
    elif not given:
        launch.variables[_WORKERS] = "1"
        launch.differences.append(
            f"One worker ran. Without {_WORKERS} the target has one for each GPU, or each vCPU."
        )


def _java() -> Path | None:
    """Its home."""
    home = os.environ.get("JAVA_HOME")
    found = (home and shutil.which(Path(home, "bin", "java"))) or shutil.which("java")
    return Path(found).resolve().parents[1] if found else None
