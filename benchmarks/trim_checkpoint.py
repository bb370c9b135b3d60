"""Saves the first layers of a checkpoint with the start of its BPE vocabulary: real weights in a small folder."""

import argparse
import json
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its special tokens must come first"
    )
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocab", type=int, default=6144)
    args = parser.parse_args()

    model: Any = AutoModelForCausalLM.from_pretrained(args.model, num_hidden_layers=args.layers)
    model.resize_token_embeddings(args.vocab)
    model.save_pretrained(args.out)

    whole: Any = AutoTokenizer.from_pretrained(args.model)
    spec = json.loads(whole.backend_tokenizer.to_str())
    vocab = spec["model"]["vocab"] = {piece: i for piece, i in spec["model"]["vocab"].items() if i < args.vocab}
    spec["model"]["merges"] = [[a, b] for a, b in spec["model"]["merges"] if {a, b, a + b} <= vocab.keys()]
    backend = Tokenizer.from_str(json.dumps(spec))
    trimmed = PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=whole.chat_template, **whole.special_tokens_map
    )
    trimmed.save_pretrained(args.out)


if __name__ == "__main__":
    main()
