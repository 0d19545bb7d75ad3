"""Start a package or a user's archive as SageMaker does, with Moorage as its server."""

from pathlib import Path

from moorage.artifact.package import RUNTIME
from moorage.artifact.script import find_script
from moorage.catalog.containers import Container, find_container, toolkit_images
from moorage.catalog.problems.loading import INVALID_OPTION
from moorage.checks.rules import NOT_CHECKED
from moorage.targets.packing import locks
from moorage.targets.packing.contents import own_code
from moorage.targets.rehearsal.environment import MOUNT, Listing, build, is_exact, wheels_for
from moorage.targets.rehearsal.stage import Launch, Scene
from moorage.targets.sagemaker import rehearsal_stock as stock
from moorage.targets.sagemaker.package import CONTAINER, ENVIRONMENT
from moorage.targets.sagemaker.rehearsal_image import (
    ENTRY,
    REQUIREMENTS,
    libraries,
    pins_of,
    supply_pins,
)

# Outside a private network the package's own `main` might bind every interface.
_ON_LOOPBACK = """
import os
from sagemaker_huggingface_inference_toolkit import serving
command, environment = serving.prepare()
os.execve(command[0], [*command, "--host", "127.0.0.1"], environment)
"""


def launch_of(scene: Scene) -> Launch:
    named = _container(scene)
    obstacle = stock.obstacle(scene, named) if scene.context.is_stock else None
    if scene.context.is_stock and not obstacle:
        launch = stock.launch_of(scene, named)
    else:
        suits = named and named.kind == "toolkit" and not obstacle
        image = named if named and suits else toolkit_images(CONTAINER)[-1]
        launch = _route_a(scene, image) if scene.manifest else _drop_in(scene, image)
        _supply_requirements(scene, launch)
    if obstacle:
        launch.differences.append(f"Moorage answered in place of the stock server: {obstacle}")
        hint = "Run `moorage check` with the same options, which knows that server's faults."
        launch.notes.append(
            NOT_CHECKED.finding(what="The stock server", reason=obstacle, hint=hint)
        )
    launch.variables |= {
        "SAGEMAKER_BIND_TO_PORT": str(scene.port),
        "SAGEMAKER_BASE_DIR": str(scene.sandbox.model.parent),
    }
    if not scene.sandbox.tool:
        launch.variables["MOORAGE_INSTALL_REQUIREMENTS"] = "true"
    return launch


def _container(scene: Scene) -> Container | None:
    name = scene.context.deployment.container
    found = find_container(name) if name else None
    if name and not found:
        reason, hint = f"AWS has no inference image '{name}'.", f"Name one such as {CONTAINER}."
        raise INVALID_OPTION.error(option="--container", reason=reason, hint=hint)
    return found


def _route_a(scene: Scene, image: Container) -> Launch:
    assert scene.manifest
    torch = None if scene.manifest.model.endswith(".gguf") else image.packages["torch"]
    # With the pins in place the package's pip has nothing to do, which halves a rehearsal.
    installs = is_exact() or (not torch and (scene.top / RUNTIME / "wheels").is_dir())
    listings = [libraries(image if torch else None), *[pins_of(scene)] * (not installs)]
    environment = build(image.python, torch, listings)
    launch = Launch(
        "Moorage, by the image's entry point (route A)",
        environment,
        [environment.python, "-c", ENTRY if scene.sandbox.tool else _ON_LOOPBACK, "serve"],
        {k: v.replace(str(MOUNT), str(scene.sandbox.model)) for k, v in ENVIRONMENT.items()},
        is_moorage=not scene.manifest.has_script,
    )
    if installs:
        supply_pins(scene, launch)
    else:
        launch.differences.append("The package's pins were installed before the start was timed.")
    return launch


def _drop_in(scene: Scene, image: Container) -> Launch:
    model, variables = scene.context.model, scene.context.deployment.env
    is_gguf = bool(model and model.gguf)
    quantises = any("QUANTIZE" in name for name in variables) or bool(
        model and "quantization_config" in model.config
    )
    groups = ["gguf"] if is_gguf else ["tokenizing", "transformers", *["quantize"] * quantises]
    pins = Listing(locks.as_lines(locks.pins("front", *groups)).decode(), with_dependencies=False)
    torch = None if is_gguf else image.packages["torch"]
    environment = build(image.python, torch, [libraries(image if torch else None), pins])
    for name, source in own_code().items():
        (path := scene.sandbox.root / "site-packages" / name).parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_bytes(source if isinstance(source, bytes) else source.read_bytes())
    program = str(variables.get("SAGEMAKER_PROGRAM") or "inference.py")
    return Launch(
        "moorage serve",
        environment,
        [environment.python, "-m", "moorage", "serve", "--host", "127.0.0.1"],
        {"PYTHONPATH": str(scene.sandbox.inside("site-packages"))},
        is_moorage=not find_script(scene.top, program),
    )


def _supply_requirements(scene: Scene, launch: Launch) -> None:
    """Moorage's own pip installs code/requirements.txt, so it needs wheels within its reach."""
    file, bundled = scene.top / REQUIREMENTS, Path(RUNTIME, "wheels")
    has_bundle = (scene.top / bundled).is_dir()
    if not file.is_file() or (has_bundle and launch.environment.version == locks.PYTHON):
        return
    wheels = wheels_for(launch.environment, Listing.read(file, scene.top))
    # As pins, since a URL cannot be reached and a pin of torch cannot be met.
    pins = ("{}=={}\n".format(*wheel.name.split("-")) for wheel in sorted(wheels.glob("*.whl")))
    (pinned := scene.sandbox.scratch / "requirements.txt").write_text("".join(pins), "utf-8")
    launch.replaced |= {REQUIREMENTS: pinned} | ({bundled: wheels} if has_bundle else {})
    launch.visible.append(wheels)
    links = [*launch.variables.get("PIP_FIND_LINKS", "").split(), wheels.as_uri()]
    launch.variables["PIP_FIND_LINKS"] = " ".join(links)
    launch.differences.append(f"{REQUIREMENTS} was resolved and downloaded before the start.")
