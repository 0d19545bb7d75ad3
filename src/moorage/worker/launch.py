"""Start the process that runs a plan, as its engine's spec says."""

import logging
import sys
from collections.abc import Callable
from functools import partial

from moorage.engines.planner import fallback_plan
from moorage.engines.protocol import EngineProcess
from moorage.engines.registry import get_engine
from moorage.engines.spec import ServerSpec
from moorage.planning.machine import cpu_has_bfloat16
from moorage.planning.plan import GgufPlan, Plan
from moorage.worker.fallback import Fallback, RequestFallback, StartupFallback
from moorage.worker.process import WorkerProcess

log = logging.getLogger(__name__)


def launcher(plan: Plan | GgufPlan, python: str = sys.executable) -> Callable[[], EngineProcess]:
    """A function that starts the engine each time that it is called, for a `Supervisor`."""
    automatic = plan.options.engine == "auto"
    if automatic:
        log.info("Engine: %s, %s", plan.engine, plan.engine_reason)
    launch = _process_launcher(plan, python)
    if not (other := fallback_plan(plan)):
        return launch
    memory = get_engine(other.engine).memory_needed(other, cpu_has_bfloat16())
    # Its launcher is made only when it is needed, since that looks at the machine and may refuse.
    fallback = Fallback(other.engine, lambda: _process_launcher(other, python)(), memory)
    if get_engine(plan.engine).falls_back_per_request:
        launch = partial(RequestFallback, launch, fallback)
    return partial(StartupFallback, launch, fallback) if automatic else launch


def _process_launcher(plan: Plan | GgufPlan, python: str) -> Callable[[], EngineProcess]:
    spec = get_engine(plan.engine)
    if isinstance(spec, ServerSpec):
        from moorage.worker.server_process import ServerProcess

        return partial(ServerProcess, spec.load(plan))
    return partial(WorkerProcess, plan, python)
