"""Phrases as CLIP token ids, cleaned as Meta's tokenizer cleans them."""

import html
import os
from collections.abc import Sequence

import ftfy
import numpy as np
import tokenizers
import torch
from torch import Tensor

from sam3_triton.errors import CheckpointError, InvalidPrompt

MAX_CHARACTERS = 2000  # far more than fits the token limit; refused before any slow cleaning


def clean(text: str) -> str:
    if "&" in text or not (text.isascii() and text.isprintable()):  # else there is nothing to mend
        text = html.unescape(html.unescape(ftfy.fix_text(text)))
    return " ".join(text.split()).lower()


class Tokenizer:
    def __init__(self, path: str | os.PathLike[str], length: int) -> None:
        try:
            self._bpe = tokenizers.Tokenizer.from_file(os.fspath(path))
        except Exception as error:  # the library raises the bare base class
            raise CheckpointError(f"cannot read the tokenizer {path}: {error}") from None
        self._bpe.no_padding()
        self._bpe.no_truncation()
        self._bpe.encode_special_tokens = True  # a typed <|endoftext|> stays text
        self._length = length

    def ids(self, text: str, number: int = 1) -> tuple[int, ...]:
        """The start token, the content and the end token. `number` names the prompt in errors."""
        limit = self._length - 2
        if len(text) > MAX_CHARACTERS:
            raise InvalidPrompt(
                f"prompt {number} has {len(text):,} characters; the limit is {limit} tokens", number
            )
        ids = self._bpe.encode(clean(text)).ids
        count = len(ids) - 2
        if count > limit:
            raise InvalidPrompt(f"prompt {number} has {count} tokens; the limit is {limit}", number)
        if count < 1:
            raise InvalidPrompt(f"prompt {number} has 0 tokens; it needs 1 to {limit}", number)
        return tuple(ids)

    def pad(self, rows: Sequence[tuple[int, ...]]) -> tuple[Tensor, Tensor]:
        """`input_ids` and `attention_mask`. Id 0 is a real token, so the mask counts lengths."""
        mask = np.arange(self._length) < np.array([len(row) for row in rows])[:, None]
        ids = np.array([row[-1] for row in rows], np.int64)[:, None].repeat(self._length, 1)
        ids[mask] = [token for row in rows for token in row]
        return torch.from_numpy(ids), torch.from_numpy(mask.astype(np.int64))

    def encode(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        return self.pad([self.ids(text, number) for number, text in enumerate(texts, 1)])
