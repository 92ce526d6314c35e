"""What is known of models whose own files don't say it."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

from umekomi_server.source import Source
from umekomi_shared.errors import SetupError

RECORD = "umekomi.json"  # what `train` writes beside the weights
RECORD_FORMAT = 2  # Format 1 has the same fields, but there LUKE's ids are those of transformers' conversion.


@dataclass(frozen=True)
class Family:
    segmenter: str | None = None
    max_length: int | None = None
    mean_of_last_layer: bool = False
    prompts: tuple[tuple[str, str], ...] = ()
    is_guessed: bool = False  # from a folder's name, which two publishers may share


_KYOTO = Family("jumanpp", max_length=128)
_KYOTO_VOCABULARY = "bdd748bf83e0ade39fb80b6dedc815f0"
# The publisher on the hub, and the model's name there or as a folder.
_NAMED = [
    ("", r"Japanese_L-\d+_H-\d+_A-\d+_E-30_BPE.*", _KYOTO),
    ("", r"NICT_BERT-base_JapaneseWikipedia_(32K_BPE|100K)", Family("mecab-juman")),
    ("ku-nlp", r"deberta-v2-(tiny|base|large)-japanese", Family("jumanpp")),
    ("nlp-waseda", r"roberta-(base|large)-japanese(-with-auto-jumanpp)?", Family("jumanpp", max_length=128)),
    ("nlp-waseda", r"roberta-large-japanese-seq512(-with-auto-jumanpp)?", Family("jumanpp", max_length=512)),
    ("sonoisa", r"sentence-bert-base-ja-mean-tokens(-v2)?", Family(mean_of_last_layer=True)),
    (
        "cl-nagoya",
        r"ruri-(small|base|large)(-v2)?",
        Family(prompts=(("query", "クエリ: "), ("document", "文章: "))),
    ),
    (
        "cl-nagoya",
        r"ruri-v3-\d+m",
        Family(prompts=(("query", "検索クエリ: "), ("document", "検索文書: "), ("topic", "トピック: "))),
    ),
]


def family_of(source: Source) -> Family:
    if record := source.json(RECORD):
        if record["format"] not in (1, RECORD_FORMAT):
            raise SetupError(f"{source.name} was trained by a newer umekomi; upgrade to serve it")
        return Family(record["segmenter"], record["max_length"])
    if hashlib.sha256("\n".join(source.wordpieces or ()).encode()).hexdigest()[:32] == _KYOTO_VOCABULARY:
        return _KYOTO
    is_from_hub = not Path(source.name).expanduser().exists()
    names = [source.name, source.path, source.config.get("_name_or_path") or ""]
    for publisher, pattern, family in _NAMED:
        if is_from_hub and not source.name.startswith(publisher):
            continue
        # The second form is a snapshot in the hub's cache.
        if any(re.search(rf"(^|/){pattern}(\.zip)?/?$|--{publisher}--{pattern}/", name) for name in names):
            return replace(family, is_guessed=not is_from_hub)
    return Family()
