"""Put PEFT adapters on a model, check that each loaded completely, and switch between them."""

import re
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from moorage.artifact.lora import change_to_base, has_only_lora_matrices
from moorage.artifact.model import Adapter
from moorage.catalog.problems.loading import ADAPTER_MISMATCH, PROMPT_ADAPTER, UNSUPPORTED_ADAPTER
from moorage.core.findings import MoorageError
from moorage.core.wording import cause, some
from moorage.engines.transformers.multi_lora import MultiLora

StateDict = dict[str, Tensor]

_PREFIX = "base_model.model."
# These tensors have a row for each token, except lora_embedding_A, which has a column.
_PER_TOKEN = re.compile(
    r"\.(embed_tokens|wte|embed_in|embed_out|word_embeddings|shared|lm_head)"
    r"(\.token_adapter)?(\.base_layer|\.lora_B|\.modules_to_save|\.original_module)?"
    r"\.(weight|bias)$|\.lora_embedding_A$"
)
_TIED_TOKENS = re.compile(r"\.(lm_head|embed_out)\.token_adapter\.trainable_tokens_delta")
_CLASSIFIER = re.compile(r"\.(score|classifier|classifier\.out_proj)\.weight$")


def read_weights(path: Path) -> StateDict:
    if path.suffix == ".safetensors":
        return load_file(path)
    weights: StateDict = torch.load(path, map_location="cpu", weights_only=True)
    return weights


def label_count(adapters: Iterable[StateDict]) -> int | None:
    """A classifier's adapter brings its own head, whose size its base's config does not know."""
    heads = (t for weights in adapters for name, t in weights.items() if _CLASSIFIER.search(name))
    return next((head.shape[0] for head in heads), None)


def _token_axis(name: str) -> int:
    return 1 if name.endswith("lora_embedding_A") else 0


class Adapters:
    """Changes the model in place. The name None stands for the base model alone."""

    def __init__(self, model: Any, adapters: Sequence[Adapter], weights: dict[str, StateDict]):
        self._model = model
        self._peft: Any = None
        self._active: str | None = None
        # PEFT uses an adapter's name as an attribute, and the user's name may not be a valid one.
        self._keys = {adapter.name: f"adapter{index}" for index, adapter in enumerate(adapters)}
        # Base weights that an adapter replaces, such as resized embeddings, for each name.
        self._replaced: dict[str | None, dict[torch.nn.Parameter, Tensor]] = {None: {}}
        self._vocabulary_sizes: dict[str | None, int | None] = {None: None}
        self._plain_loras = [
            self._keys[adapter.name]
            for adapter in adapters
            if has_only_lora_matrices(adapter.config, weights[adapter.name])
        ]
        self._multi_lora: MultiLora | None = None
        if not adapters:
            return
        self._resize_vocabulary(weights)
        with ExitStack() as restore:
            for adapter in adapters:
                self._attach(adapter, weights.pop(adapter.name), alone=len(adapters) == 1)
                if self._keys[adapter.name] in self._plain_loras:
                    self._set_aside(self._keys[adapter.name], restore)
        model.eval()
        self._switch(None)

    @property
    def replaced_weights(self) -> set[torch.nn.Parameter]:
        return set(self._replaced[None])

    def vocabulary_size(self, name: str | None) -> int:
        """Rows past this belong to another adapter's vocabulary."""
        return self._vocabulary_sizes.get(name) or int(
            self._model.config.get_text_config().vocab_size
        )

    def activate(self, name: str | None) -> None:
        if name != self._active:
            self._switch(name)

    def enable_mixed_batches(self) -> None:
        """Let plain LoRAs share a forward pass. Call it once the base's layers are final."""
        if self._plain_loras and not self._multi_lora:
            self.activate(None)
            self._multi_lora = MultiLora(self._model, self._plain_loras)

    def batch_key(self, name: str | None) -> str:
        """Adapters with the same key can share a forward pass. The base model's key is empty."""
        if name is None or (self._multi_lora and self._keys[name] in self._multi_lora.keys):
            return ""
        return self._keys[name]

    def applied(self, names: Sequence[str | None]) -> AbstractContextManager[None]:
        """For one forward pass, whose tokens have these adapters, all with one `batch_key`."""
        if not self._multi_lora or self.batch_key(names[0]):
            self.activate(names[0])
            return nullcontext()
        if self.batch_key(self._active):
            self.activate(None)
        return self._multi_lora.route([name and self._keys[name] for name in names])

    def _switch(self, name: str | None) -> None:
        tuner = self._peft.base_model
        if name is None:
            tuner.disable_adapter_layers()
        else:
            if self._active is None:
                tuner.enable_adapter_layers()
            tuner.set_adapter(self._keys[name], inference_mode=True)
        for parameter, data in (self._replaced[None] | self._replaced[name]).items():
            parameter.data = data
        self._active = name

    def _resize_vocabulary(self, weights: dict[str, StateDict]) -> None:
        """Grow the model to the largest vocabulary, and pad the smaller ones' tensors to match."""
        base = getattr(self._model.config.get_text_config(), "vocab_size", None)
        if base is None:
            return
        sizes: dict[str | None, int] = {None: base}
        for name, tensors in weights.items():
            rows = (
                t.shape[_token_axis(key)] for key, t in tensors.items() if _PER_TOKEN.search(key)
            )
            sizes[name] = max(rows, default=base)
        largest = max(sizes.values())
        if largest > base:
            self._model.resize_token_embeddings(largest, mean_resizing=False)
        for tensors in weights.values():
            for key in filter(_PER_TOKEN.search, list(tensors)):
                shape, axis = list(tensors[key].shape), _token_axis(key)
                shape[axis] = largest - shape[axis]
                tensors[key] = torch.cat([tensors[key], tensors[key].new_zeros(shape)], axis)
        self._vocabulary_sizes = dict(sizes)

    def _attach(self, adapter: Adapter, weights: StateDict, alone: bool) -> None:
        import peft

        def mismatch(detail: str) -> MoorageError:
            base = adapter.config.get("base_model_name_or_path") or "it does not say which"
            return ADAPTER_MISMATCH.error(
                adapter.folder, name=adapter.name, detail=detail, base=base
            )

        key = self._keys[adapter.name]
        config = _peft_config(adapter, weights, alone)
        try:
            with warnings.catch_warnings(action="ignore"):
                if self._peft is None:
                    self._peft = peft.PeftModel(self._model, config, key)
                else:
                    self._peft.add_adapter(key, config)
                self._extract_base_weights(adapter.name, weights)
                report = peft.set_peft_model_state_dict(self._peft, weights, key)
        except (ValueError, RuntimeError, KeyError) as error:
            if not alone and re.search("ModulesToSaveWrapper|modules_to_save cannot", str(error)):
                reason = "and another adapter tune one layer, one by LoRA and one by replacing it"
                facts = {"name": adapter.name, "reason": reason, "hint": "Serve them apart."}
                raise UNSUPPORTED_ADAPTER.error(adapter.folder, **facts) from error
            raise mismatch(cause(error)) from error
        # PEFT saves a tied head's trainable tokens, and then takes them from the embeddings.
        unused = (name for name in report.unexpected_keys if not _TIED_TOKENS.search(name))
        if unexpected := [_module_name(name, key) for name in unused]:
            raise mismatch(f"it has weights for layers that are not there: {some(unexpected)}.")
        if absent := [
            _module_name(name, key) for name in report.missing_keys if f".{key}." in name
        ]:
            raise mismatch(f"it has no weights for {some(absent)}.")

    def _set_aside(self, key: str, restore: ExitStack) -> None:
        """PEFT walks through every adapter's modules to add one more, which for 100 is minutes."""
        for module in list(self._model.modules()):
            if isinstance(module, torch.nn.ModuleDict) and key in module:
                restore.callback(module.add_module, key, module.pop(key))

    def _extract_base_weights(self, name: str, weights: StateDict) -> None:
        """Take out the base weights that it replaces, which PEFT would load for every adapter."""
        parameters = dict(self._peft.named_parameters(remove_duplicate=False))
        replaced = self._replaced[name] = {}
        for key in list(weights):
            # Saved with its embeddings, a replaced module is there under two names.
            if ".modules_to_save." in key:
                weights.setdefault(key.replace(".modules_to_save.", "."), weights.pop(key))
                continue
            plain = key.replace(".base_layer.", ".")
            owner, _, leaf = plain.rpartition(".")
            places = (plain, f"{owner}.base_layer.{leaf}", f"{owner}.original_module.{leaf}")
            parameter = next((parameters[p] for p in places if p in parameters), None)
            if (
                parameter is None
                or f"{owner}.modules_to_save.{self._keys[name]}.{leaf}" in parameters
            ):
                continue
            tensor = weights.pop(key).to(parameter.device, parameter.dtype)
            if tensor.shape != parameter.shape:
                raise ValueError(f"{key} is {list(tensor.shape)}, not {list(parameter.shape)}")
            self._replaced[None].setdefault(parameter, parameter.data)
            replaced[parameter] = tensor


def _module_name(name: str, key: str) -> str:
    return name.removeprefix(_PREFIX).replace(f".{key}.", ".")


def _peft_config(adapter: Adapter, weights: StateDict, alone: bool) -> Any:
    import peft

    def refuse(reason: str, hint: str) -> MoorageError:
        return UNSUPPORTED_ADAPTER.error(
            adapter.folder, name=adapter.name, reason=reason, hint=hint
        )

    if not weights:
        raise refuse("holds no weights", "Save it again with the PeftModel's save_pretrained.")
    with warnings.catch_warnings(action="ignore"):
        config = peft.PeftConfig.from_peft_type(**adapter.config)
    config.inference_mode = True
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise PROMPT_ADAPTER.error(adapter.folder, name=adapter.name)
    if not alone and (change := change_to_base(adapter.config)):
        raise refuse(change, "Serve it with no other adapter.")
    return config
