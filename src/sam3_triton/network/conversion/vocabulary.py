"""The tokenizer of a checkpoint that has none. SAM 3's is CLIP's, which its merges determine."""

import gzip
import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from sam3_triton.errors import CheckpointError
from sam3_triton.network import hub
from sam3_triton.network.sources import WeightFiles

CLIP_REPOSITORY = "openai/clip-vit-base-patch32"
CLIP_SIZE = 49408
_MERGES = CLIP_SIZE - 2 * 256 - 2
_MERGES_SHA256 = "f61f2adf497e6f5357c347aeb4646fabe82f341e946de5bdec5d2858e41bef4a"
_FILES = ("tokenizer.json", "merges.txt", "bpe_simple_vocab_16e6.txt.gz")
_START, _END = "<|startoftext|>", "<|endoftext|>"
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
_FIX = (
    "Set SAM3_TOKENIZER to a folder with CLIP's tokenizer.json or merges.txt, or to sam3/assets "
    "in Meta's repository"
)


def own_tokenizer(sources: Sequence[WeightFiles]) -> Path | None:
    """One that was saved with a model or an adapter, and did not just come to lie beside it."""
    saved = (x.path.with_name(_FILES[0]) for x in reversed(sources) if x.config or x.adapter)
    return next((path for path in saved if path.is_file()), None)


def named_tokenizer() -> Path | None:
    name = os.environ.get("SAM3_TOKENIZER")
    if not name:
        return None
    path = Path(name).expanduser()
    for file in (path, *(path / x for x in _FILES)):
        if file.is_file():
            return file
    raise CheckpointError(f"SAM3_TOKENIZER is {name}, which has none of {', '.join(_FILES)}")


def distinct_tokenizer(sources: Sequence[WeightFiles]) -> Path | None:
    """The file that the result depends on. CLIP's is the same wherever it comes from."""
    configs = (x.config.get("detector_config") or x.config for x in sources if x.config)
    sizes = {(x.get("text_config") or {}).get("vocab_size", CLIP_SIZE) for x in configs}
    return own_tokenizer(sources) or (named_tokenizer() if sizes - {CLIP_SIZE} else None)


def tokenizer_json(sources: Sequence[WeightFiles], size: int) -> bytes:
    """For a model with `size` tokens."""
    if own := own_tokenizer(sources):
        return _fitting(own, size, fewest=0)
    named = named_tokenizer()
    if size != CLIP_SIZE:
        if named is None:
            raise CheckpointError(
                f"{sources[-1].path} has {size:,} tokens, so its tokenizer is not CLIP's. Put its "
                "tokenizer.json beside it, or name that folder in SAM3_TOKENIZER"
            )
        return _fitting(named, size, fewest=size)
    beside = [source.path.with_name(name) for source in sources for name in _FILES]
    merges = None if named else next(filter(None, map(_clips_merges, beside)), None)
    if merges is None and (merges := _clips_merges(path := named or _download())) is None:
        raise CheckpointError(f"{path} is not CLIP's vocabulary, which SAM 3 has. {_FIX}")
    return _build(merges).to_str().encode()


def _download() -> Path:
    try:
        return hub.download_file(CLIP_REPOSITORY, "merges.txt")
    except hub.Unreachable as error:
        raise CheckpointError(
            f"the checkpoint has no tokenizer, and {CLIP_REPOSITORY} cannot be reached for "
            f"CLIP's ({error}). {_FIX}"
        ) from None


def _fitting(path: Path, size: int, fewest: int) -> bytes:
    try:
        found = Tokenizer.from_file(str(path)).get_vocab_size()
    except Exception as error:  # the library raises the bare base class
        raise CheckpointError(f"cannot read the tokenizer {path}: {error}") from None
    if not fewest <= found <= size:
        raise CheckpointError(f"{path} has {found:,} tokens, and the model has {size:,}")
    return path.read_bytes()


def _clips_merges(path: Path) -> list[str] | None:
    """None unless they are exactly those that Meta's tokenizer reads."""
    try:
        data = path.read_bytes()
        text = (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode("utf-8-sig")
        if text.startswith("{"):
            listed = json.loads(text)["model"]["merges"]
            merges = [x if isinstance(x, str) else " ".join(x) for x in listed]
        else:
            merges = text.replace("\r\n", "\n").split("\n")[1 : _MERGES + 1]
    except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError):
        return None
    found = hashlib.sha256("\n".join(merges).encode(errors="replace")).hexdigest()
    return merges if found == _MERGES_SHA256 else None


def _build(merges: list[str]) -> Tokenizer:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"{x}</w>" for x in letters), *(x.replace(" ", "") for x in merges)]
    ids = {word: number for number, word in enumerate([*words, _START, _END])}
    pairs = [(first, second) for first, second in (merge.split(" ") for merge in merges)]
    tokenizer = Tokenizer(models.BPE(ids, pairs, unk_token=_END, end_of_word_suffix="</w>"))
    tokenizer.add_special_tokens([_START, _END])
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    ends = [(x, ids[x]) for x in (_START, _END)]
    tokenizer.post_processor = processors.TemplateProcessing(f"{_START} $A {_END}", None, ends)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
