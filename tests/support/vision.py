"""Tiny random vision-language models, in the files that their publishers' repositories have.

The processors' configs are written as JSON, because their classes need torchvision to be made.
"""

import json

import torch
import transformers
from tokenizers import Tokenizer

from moorage.engines.text.video_processor import optional_video_processor
from support import tiny

QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
GEMMA_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
# As in the real models, the embeddings have more rows than the tokenizer has tokens.
TEXT = tiny.SHAPE | {"vocab_size": tiny.VOCABULARY + 16}
NORMALISED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _template(image):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
        "{% if p.type == 'image' %}" + image + "{% else %}{{ p.text }}{% endif %}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def _save(folder, config, tokenizer, **files):
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    # Gemma's projection starts as zeros, with which no picture would change the answer.
    for name, weight in model.named_parameters():
        if "projection_weight" in name:
            torch.nn.init.normal_(weight, std=0.2)
    tiny.save(folder, model, tokenizer)
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def _save_qwen(folder, model_type, text, vision, processor, **files):
    template = _template("<|vision_start|><|image_pad|><|vision_end|>")
    tokenizer = tiny.tokenizer(template, wrap="$A")
    tokenizer.add_tokens(QWEN_TOKENS, special_tokens=True)
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    shape = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=TEXT | text,
        vision_config=shape | {"out_hidden_size": 64, "initializer_range": 0.2} | vision,
        **dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_TOKENS), strict=True)),
    )
    patches = {"patch_size": config.vision_config.patch_size, "temporal_patch_size": 2}
    common = NORMALISED | patches | {"merge_size": 2, "processor_class": processor}
    return _save(folder, config, tokenizer, **{name: common | own for name, own in files.items()})


def _mrope(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4} | more}


def save_qwen2_5_vl(folder, **text):
    images = {"image_processor_type": "Qwen2VLImageProcessor"}
    return _save_qwen(
        folder,
        "qwen2_5_vl",
        _mrope(mrope_section=[2, 3, 3]) | text,
        {"fullatt_block_indexes": [1], "window_size": 56},
        "Qwen2_5_VLProcessor",
        preprocessor_config=images | {"min_pixels": 56 * 56, "max_pixels": 112 * 112},
    )


def _save_qwen3(folder, model_type, text, **vision):
    size = {"size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128}}
    return _save_qwen(
        folder,
        model_type,
        text,
        {"num_position_embeddings": 16} | vision,
        "Qwen3VLProcessor",
        preprocessor_config=size | {"image_processor_type": "Qwen2VLImageProcessorFast"},
        video_preprocessor_config=size | {"video_processor_type": "Qwen3VLVideoProcessor"},
    )


def save_qwen3_vl(folder, **text):
    rope = _mrope(mrope_section=[4, 2, 2], mrope_interleaved=True)
    return _save_qwen3(folder, "qwen3_vl", rope | text, deepstack_visual_indexes=[0])


def save_qwen3_5(folder, **text):
    """A hybrid: its first layer has linear attention."""
    rope = _mrope(mrope_section=[2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.5)
    linear = {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    return _save_qwen3(folder, "qwen3_5", rope | linear | text)


def save_gemma3(folder, **text):
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str()),
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=GEMMA_TOKENS,
        chat_template="{{ bos_token }}" + _template("<start_of_image>"),
    )
    windows = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    # With a tied head, a random model only repeats its last token.
    untied = {"tie_word_embeddings": False}
    config = transformers.Gemma3Config(
        text_config=TEXT | windows | {"query_pre_attn_scalar": 16} | untied | text,
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
            "vision_use_head": False,
        },
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
        initializer_range=0.2,
        **untied,
    )
    named = {"processor_class": "Gemma3Processor", "image_seq_length": 4}
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}}
    return _save(
        folder,
        config,
        tokenizer,
        processor_config=named,
        preprocessor_config=named | NORMALISED | images,
    )


def save_llava(folder):
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**tiny.VISION_SHAPE),
        text_config=transformers.MistralConfig(**tiny.SHAPE, sliding_window=48),
        image_token_index=tiny.SPECIALS.index("<image>"),
    )
    square = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    own = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(**square),
        tiny.tokenizer(None),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=tiny.VICUNA_TEMPLATE,
    )
    return _save(folder, config, own)


def save_idefics3(folder):
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
    )
    own = transformers.Idefics3Processor(
        images, tiny.tokenizer(None), image_seq_len=4, chat_template=_template("<image>")
    )
    config = transformers.Idefics3Config(
        vision_config=tiny.VISION_SHAPE | {"initializer_range": 0.2},
        text_config=TEXT | {"model_type": "llama"},
        image_token_id=own.image_token_id,
        pad_token_id=tiny.PAD,
    )
    return _save(folder, config, own)


BUILDERS = {
    "llava": save_llava,
    "llava_next": tiny.save_llava_next,
    "idefics3": save_idefics3,
    "qwen2_5_vl": save_qwen2_5_vl,
    "qwen3_vl": save_qwen3_vl,
    "qwen3_5": save_qwen3_5,
    "gemma3": save_gemma3,
}


def processor(folder):
    with optional_video_processor():
        return transformers.AutoProcessor.from_pretrained(folder)


def greedy(folder, question, pictures=(), new_tokens=8, **options):
    """The reference: the ids that transformers' own generate gives for one turn."""
    own = processor(folder)
    parts = [*({"type": "image"} for _ in pictures), {"type": "text", "text": question}]
    text = own.apply_chat_template([{"role": "user", "content": parts}], add_generation_prompt=True)
    images = {"images": [list(pictures)]} if pictures else {}
    opens = not text.startswith(own.tokenizer.bos_token)
    inputs = own(text=[text], **images, add_special_tokens=opens, return_tensors="pt")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    output = model.generate(**inputs, do_sample=False, max_new_tokens=new_tokens, **options)
    return output[0, inputs["input_ids"].shape[1] :].tolist()
