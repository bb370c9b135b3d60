"""A tiny random chat model on disk, for tests that start from a model's name: python chat_model.py FOLDER"""

import sys

from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

from models import tiny_model

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def save_chat_model(folder):
    vocab = {piece: index for index, piece in enumerate(["<|endoftext|>", *sorted(ByteLevel.alphabet())])}
    Qwen2Tokenizer(vocab=vocab, merges=[], chat_template=TEMPLATE).save_pretrained(folder)
    ends = list(range(0, len(vocab), 20))  # so that some random completions end, and some don't
    tiny_model("qwen2", head_dim=64, vocab_size=len(vocab), eos_token_id=ends).save_pretrained(folder)
    return str(folder)


if __name__ == "__main__":
    save_chat_model(sys.argv[1])
