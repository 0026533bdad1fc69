import gzip
import json

import httpx
import pytest
from support.scenes import shared

from sam3_triton import demo
from sam3_triton.errors import CheckpointError
from sam3_triton.network.conversion.vocabulary import CLIP_SIZE, tokenizer_json
from sam3_triton.network.sources import WeightFiles
from sam3_triton.pipeline.tokenizer import Tokenizer

METAS = "bpe_simple_vocab_16e6.txt.gz"


@pytest.fixture
def weights(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise httpx.ConnectError("no network")

    monkeypatch.delenv("SAM3_TOKENIZER", raising=False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    return [WeightFiles.at(tmp_path / "sam3.pt")]


@pytest.fixture
def merges(tmp_path):
    """As transformers writes them."""
    lines = gzip.decompress(shared("clip", METAS).read_bytes()).decode().split("\n")
    (path := tmp_path / "clip" / "merges.txt").parent.mkdir()
    path.write_text("\n".join(["#version: 0.2", *lines[1:48895], ""]), "utf-8")
    return path


def test_every_form_of_clips_vocabulary_gives_metas_ids(weights, merges, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.hf_hub_download", lambda *_: merges)
        built = tokenizer_json(weights, CLIP_SIZE)
    (tmp_path / "tokenizer.json").write_bytes(built)
    tokenizer = Tokenizer(tmp_path / "tokenizer.json", 1000)
    cases = json.loads(shared("clip", "tokens.json").read_text())
    assert [list(tokenizer.ids(case["text"])) for case in cases] == [x["ids"] for x in cases]

    assert tokenizer_json(weights, CLIP_SIZE) == built  # it now lies beside the weights
    (tmp_path / "tokenizer.json").unlink()
    merges.write_text(merges.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    for named in (merges.parent, shared("clip", METAS)):
        monkeypatch.setenv("SAM3_TOKENIZER", str(named))
        assert tokenizer_json(weights, CLIP_SIZE) == built


def test_another_vocabulary_is_never_taken_for_clips(weights, tmp_path, monkeypatch):
    (tmp_path / "tokenizer.json").write_bytes((demo.CHECKPOINT / "tokenizer.json").read_bytes())
    with pytest.raises(CheckpointError, match=r"openai/clip.*no network.*Set SAM3_TOKENIZER"):
        tokenizer_json(weights, CLIP_SIZE)
    monkeypatch.setenv("SAM3_TOKENIZER", str(tmp_path))
    with pytest.raises(CheckpointError, match="is not CLIP's vocabulary"):
        tokenizer_json(weights, CLIP_SIZE)
    with pytest.raises(CheckpointError, match="has 576 tokens, and the model has 600"):
        tokenizer_json(weights, 600)
    monkeypatch.setenv("SAM3_TOKENIZER", str(tmp_path / "absent"))
    with pytest.raises(CheckpointError, match="absent, which has none of"):
        tokenizer_json(weights, CLIP_SIZE)
