"""The transformers engine runs every checkpoint and task, and honours every request field."""

from importlib.util import find_spec

from moorage.catalog.problems.loading import MISSING_EXTRA
from moorage.core.findings import MoorageError
from moorage.core.options import ModelOptions
from moorage.core.requests import BEAM_OPTIONS, GENERATE_OPTIONS
from moorage.engines.protocol import WorkerEngine
from moorage.engines.spec import SAMPLER_FIELDS, TEXT_FIELDS, WorkerSpec
from moorage.planning.plan import Plan


class TransformersSpec(WorkerSpec):
    name = title = "transformers"
    default_for = "checkpoint"
    request_fields = (
        TEXT_FIELDS
        | SAMPLER_FIELDS
        | {
            *("source_language", "target_language", *GENERATE_OPTIONS, *BEAM_OPTIONS),
            *("pooled", "parameters"),
        }
    )
    takes_draft = True
    module = package = "torch"

    def missing_extra(self, options: ModelOptions) -> MoorageError | None:
        if options.quantize and not find_spec("bitsandbytes"):
            return MISSING_EXTRA.error(feature="--quantize", package="bitsandbytes")
        return None

    def lock_groups(self, *, quantized: bool = False) -> tuple[str, ...]:
        return ("tokenizing", "transformers", *["quantize"] * quantized)

    def load(self, plan: Plan) -> WorkerEngine[Plan]:
        from moorage.engines.transformers.engine import load_engine

        return load_engine(plan)


SPEC = TransformersSpec()
