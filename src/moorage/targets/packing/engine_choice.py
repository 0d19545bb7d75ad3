"""Choose a package's engine for the hardware that it goes to, not for this machine's."""

from dataclasses import replace
from typing import Any

from moorage.artifact.package import Manifest
from moorage.catalog.instances import Instance
from moorage.engines.planner import with_engine
from moorage.planning.machine import Host
from moorage.planning.plan import GgufPlan, Plan


def for_target(manifest: Manifest, plan: Plan | GgufPlan, instance: Instance | None) -> Manifest:
    """The package installs that engine, and `auto` then finds it where it runs."""
    if manifest.has_script:
        return manifest
    packed: Any = plan
    if manifest.merged:
        packed = replace(packed, model=replace(packed.model, adapters=(), default_adapter=None))
    host = Host.of(instance)
    if isinstance(plan, GgufPlan):
        # The llama.cpp that a package installs uses no GPU.
        host = replace(host, has_gpu=False)
    return replace(manifest, engine=with_engine(packed, host).engine)
