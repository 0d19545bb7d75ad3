"""llama-server from the xllamacpp wheel, taking those of its flags that Moorage uses."""

import argparse
import signal

import xllamacpp

_NUMBERS = {
    "ctx-size": "n_ctx",
    "parallel": "n_parallel",
    "cache-ram": "cache_ram_mib",
    "batch-size": "n_batch",
    "ubatch-size": "n_ubatch",
}
_SWITCHES = {
    "kv-unified": ("kv_unified", True),
    "jinja": ("use_jinja", True),
    "embedding": ("embedding", True),
    "lora-init-without-apply": ("lora_init_without_apply", True),
    "no-prefill-assistant": ("prefill_assistant", False),
    "no-webui": ("ui", False),
    "no-slots": ("endpoint_slots", False),
    "offline": ("offline", True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in (
        "model",
        "host",
        "mmproj",
        "lora",
        "pooling",
        "threads",
        "model-draft",
        "spec-type",
    ):
        parser.add_argument(f"--{flag}", default="")
    for flag, name in _NUMBERS.items():
        parser.add_argument(f"--{flag}", dest=name, type=int)
    for flag, (name, value) in _SWITCHES.items():
        parser.add_argument(f"--{flag}", dest=name, action="store_const", const=value)
    given = vars(parser.parse_args())

    params = xllamacpp.CommonParams()
    params.model.path, params.mmproj.path = given.pop("model"), given.pop("mmproj")
    params.hostnames = [given.pop("host")]
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = int(given.pop("threads"))
    adapters = filter(None, given.pop("lora").split(","))
    params.lora_adapters = [xllamacpp.CommonAdapterLoraInfo(path, 1.0) for path in adapters]
    if pooling := given.pop("pooling"):
        params.pooling_type = xllamacpp.llama_pooling_type[f"LLAMA_POOLING_TYPE_{pooling.upper()}"]
    draft = params.speculative.draft
    draft.mparams.path = given.pop("model_draft")
    draft.cpuparams.n_threads = draft.cpuparams_batch.n_threads = params.cpuparams.n_threads
    if kind := given.pop("spec_type").upper().replace("-", "_"):
        params.speculative.types = [
            xllamacpp.common_speculative_type[f"COMMON_SPECULATIVE_TYPE_{kind}"]
        ]
    for name, value in given.items():
        if value is not None:
            setattr(params, name, value)
    # It serves from a thread of its own, for as long as it is referred to.
    _server = xllamacpp.Server(params)
    while True:
        signal.pause()


if __name__ == "__main__":
    main()
