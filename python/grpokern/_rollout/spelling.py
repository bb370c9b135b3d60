"""The bytes that each token spells, for matching stop strings in the engine."""

import re
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

Packed = tuple[NDArray[np.uint8], NDArray[np.int32]]

_known: WeakKeyDictionary[PreTrainedTokenizerBase, Packed] = WeakKeyDictionary()


def pack(strings: Sequence[bytes]) -> Packed:
    return np.frombuffer(b"".join(strings), np.uint8), np.cumsum([len(s) for s in strings], dtype=np.int32)


def spellings(tokenizer: PreTrainedTokenizerBase) -> Packed:
    if tokenizer not in _known or len(_known[tokenizer][1]) < len(tokenizer):  # tokens can be added
        _known[tokenizer] = pack(_spell_all(tokenizer))
    return _known[tokenizer]


def _spell_all(tokenizer: PreTrainedTokenizerBase) -> list[bytes]:
    """Decoding tokens one by one would lose leading spaces and split characters, so read the pieces."""
    vocabulary, added = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    byte_level = tokenizer.convert_tokens_to_string(["a\u0120b"]) == "a b"
    table = [b""] * (max(vocabulary.values()) + 1)
    for piece, token in vocabulary.items():
        if piece in added:
            table[token] = piece.encode()
        elif byte_level and all(char in byte_of for char in piece):
            table[token] = bytes(byte_of[char] for char in piece)
        elif re.fullmatch("<0x[0-9A-F]{2}>", piece):  # SentencePiece's byte fallback
            table[token] = bytes.fromhex(piece[3:5])
        else:
            table[token] = piece.replace("\u2581", " ").encode()
    return table
