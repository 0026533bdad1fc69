"""Phrases as text features: tokenized, looked up, and encoded once for a whole batch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from sam3_triton.contract import TEXT
from sam3_triton.pipeline.caches import Cache, bytes_in, own
from sam3_triton.pipeline.prompting import Ids, Tokens, chunks
from sam3_triton.pipeline.tokenizer import Tokenizer
from sam3_triton.prompts import Prompt
from sam3_triton.runners.base import Runner

CACHE_BYTES = 32_000_000
WITHOUT_TEXT = "visual"  # what the model was trained to read beside boxes alone


class Texts(NamedTuple):
    """One request's phrases."""

    ids: Sequence[Ids]  # one for each prompt
    tokens: dict[Ids, Tokens]
    new: Sequence[Ids]  # those that were not cached
    keep: bool


class Phrases:
    def __init__(self, runner: Runner, tokenizer: Tokenizer) -> None:
        self._runner, self._tokenizer = runner, tokenizer
        self._ids = lru_cache(1024)(tokenizer.ids)
        self.cache: Cache[Tokens] = Cache(CACHE_BYTES)

    def look_up(self, prompts: Sequence[Prompt], use_cache: bool) -> Texts:
        tokenize = self._ids if use_cache else self._tokenizer.ids
        ids = [tokenize(x.text or WITHOUT_TEXT, number) for number, x in enumerate(prompts, 1)]
        distinct = dict.fromkeys(ids)
        known = {x: tokens for x in distinct if use_cache and (tokens := self.cache.get(x))}
        return Texts(ids, known, [phrase for phrase in distinct if phrase not in known], use_cache)

    def encode(self, batch: Sequence[Texts]) -> None:
        """Whatever `look_up` did not find."""
        encoded: dict[Ids, Tokens] = {}
        new = dict.fromkeys(phrase for texts in batch for phrase in texts.new)
        for chunk in chunks(list(new), self._runner.most_phrases):
            input_ids, mask = self._tokenizer.pad(chunk)
            out = self._runner.run(TEXT, {"input_ids": input_ids, "attention_mask": mask})
            rows = zip(out["text_features"], out["text_mask"], strict=True)
            encoded |= zip(chunk, rows, strict=True)
        for texts in batch:
            for phrase in texts.new:
                features, real = encoded[phrase]
                texts.tokens[phrase] = (
                    (own(features), own(real)) if texts.keep else (features, real)
                )

    def remember(self, texts: Texts) -> None:
        for phrase in texts.new if texts.keep else ():
            self.cache.put(phrase, texts.tokens[phrase], bytes_in(*texts.tokens[phrase]))
