"""Which process runs a plan."""

import logging
import sys
from collections.abc import Callable
from functools import partial

from moorage.engines.planner import fallback_plan
from moorage.engines.protocol import EngineProcess
from moorage.engines.registry import get_engine
from moorage.planning.machine import cpu_has_bfloat16
from moorage.planning.plan import GgufPlan, Plan
from moorage.worker.fallback import FallingBack
from moorage.worker.process import WorkerProcess
from moorage.worker.spare import WithSpare

log = logging.getLogger(__name__)


def launcher(plan: Plan | GgufPlan, python: str = sys.executable) -> Callable[[], EngineProcess]:
    if plan.options.engine == "auto":
        log.info("Engine: %s, %s", plan.engine, plan.engine_reason)
    launch = _process(plan, python)
    general = fallback_plan(plan)
    if not general or general.engine == plan.engine:
        return launch

    def second() -> Callable[[], EngineProcess]:
        # Made only when needed, since it looks at the machine and may refuse.
        return _process(general, python)

    if plan.engine == "openvino":
        needed = get_engine(general.engine).memory_needed(general, cpu_has_bfloat16())
        launch = partial(WithSpare, launch, second, general.engine, needed)
    if plan.options.engine == "auto":
        launch = partial(FallingBack, launch, second, general.engine)
    return launch


def _process(plan: Plan | GgufPlan, python: str) -> Callable[[], EngineProcess]:
    if plan.engine in ("transformers", "openvino"):
        return partial(WorkerProcess, plan, python)
    from moorage.worker.server_process import ServerProcess

    if isinstance(plan, Plan):
        from moorage.engines.vllm.server import VllmServer

        return partial(ServerProcess, VllmServer(plan))
    from moorage.engines.llama_cpp.server import LlamaServer

    return partial(ServerProcess, LlamaServer(plan))
