"""Let a processor load without its video part, which needs torchvision. Moorage takes no videos."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers
from transformers import processing_utils

from moorage.artifact.configs import read_json


class NoVideoProcessor(transformers.utils.PushToHubMixin):  # type: ignore[misc]
    """It has the saved settings, which some processors read when they are made, and no code."""

    # A chat template is given these even for text.
    num_frames = fps = None

    @classmethod
    def from_pretrained(cls, folder: str | Path, **_options: Any) -> "NoVideoProcessor":
        made, folder = cls(), Path(folder)
        made.__dict__.update(
            read_json(folder / "processor_config.json").get("video_processor")
            or read_json(folder / "video_preprocessor_config.json")
            or read_json(folder / "preprocessor_config.json")
        )
        return made

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def __call__(self, *_videos: Any, **_options: Any) -> Any:
        raise ImportError("Videos need torchvision, which is not installed.")


@contextmanager
def optional_video_processor() -> Iterator[None]:
    """transformers has no option for this: it loads every part, and checks the class of each."""
    if transformers.utils.is_torchvision_available():
        yield
        return
    from transformers.models.smolvlm import processing_smolvlm

    mixin = processing_utils.ProcessorMixin
    check = mixin.check_argument_for_proper_class

    def check_others(processor: Any, name: str, part: Any) -> Any:
        return type(part) if isinstance(part, NoVideoProcessor) else check(processor, name, part)

    auto = {"video_processor": (__name__, NoVideoProcessor.__name__)}
    with (
        patch.dict(processing_utils.MODALITY_TO_AUTOPROCESSOR_MAPPING._MAPPING_NAMES, auto),
        patch.object(mixin, "check_argument_for_proper_class", check_others),
        # It refuses to be made without num2words, with which it counts a video's frames.
        patch.object(processing_smolvlm, "num2words", processing_smolvlm.num2words or str),
    ):
        yield
