"""Tiny random models that also take images, and a processor."""

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from episodes import chat_tokenizer
from grpokern._perf.workload import word_tokenizer
from models import VOCAB, tiny_model

EOS, IMAGE = "<1>", VOCAB - 1
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
_TOWER |= {"image_size": 8, "patch_size": 4}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "depth": 1, "out_hidden_size": 96}
_QWEN_TOWER |= {"num_position_embeddings": 4, "patch_size": 2}

# A row a model type: the family of its language model, and the rest of its config.
KINDS = {
    "gemma3": ("gemma3_text", {"vision_config": _TOWER, "mm_tokens_per_image": 4}),
    "mistral3": ("ministral3", {"vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 8}}),
    "qwen3_5": ("qwen3_5_text", {"vision_config": _QWEN_TOWER}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {"vision_config": _QWEN_TOWER}),
    "gemma4": ("gemma4_text", {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8}}),
}

TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }} {% else %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<208>' }} {% endfor %}{% endif %}{% endfor %}<2>"
)


def multimodal_model(kind, target=None, **config):
    """Around `tiny_model`'s language model."""
    family, settings = KINDS[kind]
    text = tiny_model(family, target, **config)
    settings = AutoConfig.for_model(kind, text_config=text.config.to_dict(), tie_word_embeddings=False, **settings)
    settings.image_token_id = IMAGE
    if kind == "gemma4":  # it puts the padding token in place of an image's, with or without an image
        settings.text_config.pad_token_id = IMAGE
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(settings, dtype=text.dtype)
    model.get_decoder().load_state_dict(text.model.state_dict(), assign=True)
    model.lm_head.load_state_dict(text.lm_head.state_dict(), assign=True)
    return model.to(text.device).eval()


def save_multimodal(kind, folder):
    tokenizer = chat_tokenizer()
    for part in multimodal_model(kind, vocab_size=len(tokenizer)), tokenizer, processor().image_processor:
        part.save_pretrained(folder)
    return str(folder)


def processor():
    """Gemma's, since the others need torchvision."""
    images = transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
    marks = {"boi_token": "<208>", "eoi_token": "<209>", "image_token": f"<{IMAGE}>"}
    words = word_tokenizer(VOCAB, eos_token=EOS, pad_token=EOS, extra_special_tokens=marks, chat_template=TEMPLATE)
    return transformers.Gemma3Processor(images, words, chat_template=TEMPLATE, image_seq_length=4)
