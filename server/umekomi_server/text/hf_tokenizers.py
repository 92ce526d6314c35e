"""Building and running a `tokenizers` pipeline, for the vocabularies that are not SentencePiece's."""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from umekomi_server.spec.files import ModelFiles
from umekomi_server.text import token_names
from umekomi_server.text.spans import Span
from umekomi_server.text.subword_model import SpecialTokens
from umekomi_shared.errors import SetupError


class HfTokenizer:
    """A `tokenizers` pipeline as a `SubwordModel`."""

    def __init__(self, backend: Tokenizer, entries: dict[str, int]) -> None:
        _make_literal(backend)
        self._backend, self.special_tokens = backend, SpecialTokens.of(backend.post_processor)
        self.size = 1 + max([*entries.values(), *backend.get_added_tokens_decoder()])
        named = getattr(backend.model, "unk_token", None)
        unknowns = (backend.token_to_id(token) for token in (named, "<unk>", "[UNK]") if token)
        self.unknown = next((id for id in unknowns if id is not None), -1)

    def encode(self, texts: list[str]) -> tuple[np.ndarray, list[int]]:
        found = [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        return np.fromiter(itertools.chain(*found), np.int32), list(map(len, found))

    def encode_with_spans(self, text: str) -> tuple[list[int], list[Span]]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def name_of(self, id: int) -> str:
        return self._backend.id_to_token(id) or ""

    def id_of(self, name: str) -> int | None:
        return self._backend.token_to_id(name)


def load(files: ModelFiles) -> Tokenizer:
    """Load the tokenizer that came with the model."""
    file = files.encoder_folder + "tokenizer.json"
    if files.has(file):
        try:
            return Tokenizer.from_buffer(files.read(file))
        except ValueError as error:
            raise token_names.damaged(files, error) from error
    if files.wordpieces and files.config["model_type"] != "mpnet":
        entries, config = _numbered(files.wordpieces), files.tokenizer_config
        backend = _with_special_tokens(models.WordPiece(entries, unk_token=token_names.special(files, "unk")), files)
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=False if "が" in entries else config.get("strip_accents"),
            lowercase=config.get("do_lower_case", "A" not in entries),
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        return backend
    folder = files.on_disk(files.encoder_folder)
    if folder is None or not any([*folder.glob("vocab.*"), *folder.glob("*.model")]):
        raise SetupError(
            f"{files.name} has no tokenizer.json, vocab.txt or SentencePiece file; "
            "copy its tokenizer's files from the model that it was made from"
        )
    from transformers import AutoTokenizer

    converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not hasattr(converted, "backend_tokenizer"):
        raise SetupError(
            f"{files.name} uses {type(converted).__name__}, which umekomi can't run; add its tokenizer.json"
        )
    return converted.backend_tokenizer


def rules_for_fingerprint(files: ModelFiles) -> list[Any]:
    """What decides the ids, beyond the vocabulary and the sample texts. For BERT's usual tokenizer that is nothing."""
    saved, merges = files.json(files.encoder_folder + "tokenizer.json"), files.encoder_folder + "merges.txt"
    if not saved:
        return [files.read(merges)] if files.has(merges) else []
    added = [token for token in saved["added_tokens"] if not token["special"]]
    steps = [saved[key] or {} for key in ("normalizer", "pre_tokenizer")]
    is_usual = [step.get("type") for step in steps] == ["BertNormalizer", "BertPreTokenizer"] and not added
    if is_usual and "continuing_subword_prefix" in saved["model"] and "merges" not in saved["model"]:
        return []
    return [hashlib.sha256(json.dumps([saved["model"], steps, added], sort_keys=True).encode()).digest()]


def bert_japanese(files: ModelFiles, entries: dict[str, int] | None = None) -> Tokenizer:
    """The subword step of BertJapaneseTokenizer. By default that is WordPiece, on white space only."""
    config = files.tokenizer_config
    kind = config.get("subword_tokenizer_type", "wordpiece") if config.get("do_subword_tokenize", True) else "word"
    entries = entries or _numbered(files.wordpieces or ())
    if not entries:
        raise SetupError(f"{files.name} has no vocab.txt; copy it from the model that this one was made from")
    model = models.WordPiece if kind == "wordpiece" else models.WordLevel
    backend = _with_special_tokens(model(entries, unk_token=token_names.special(files, "unk")), files)
    steps: list[Any] = [pre_tokenizers.WhitespaceSplit()]
    cleaning: list[Any] = []
    if config.get("word_tokenizer_type") == "basic" and config.get("do_word_tokenize", True):
        steps = [pre_tokenizers.BertPreTokenizer()]
        lower = bool(config.get("do_lower_case"))
        cleaning = [normalizers.NFC(), normalizers.BertNormalizer(handle_chinese_chars=False, lowercase=lower)]
    if kind == "character":
        steps.append(pre_tokenizers.Split(Regex("."), "isolated"))
        cleaning.append(normalizers.NFKC())
    backend.pre_tokenizer, backend.normalizer = pre_tokenizers.Sequence(steps), normalizers.Sequence(cleaning)
    return backend


def word_level(entries: dict[str, int]) -> Tokenizer:
    backend = Tokenizer(models.WordLevel(entries, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.BertProcessing(("[SEP]", entries["[SEP]"]), ("[CLS]", entries["[CLS]"]))
    backend.add_special_tokens(["[CLS]", "[UNK]", "[SEP]"])
    return backend


def add_lower_casing(backend: Tokenizer) -> None:
    """BERT's own lower-casing also strips accents, and with them dakuten. This doesn't."""
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])


def _make_literal(backend: Tokenizer) -> None:
    """Turn off truncating and padding, and make any `[SEP]` in a text ordinary characters."""
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True
    # The subword model could still match a special token as an ordinary entry. So cut after its first character.
    specials = [token.content for token in backend.get_added_tokens_decoder().values() if token.special]
    if openings := [f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in specials if len(token) > 1]:
        apart = pre_tokenizers.Split(Regex("|".join(openings)), "merged_with_previous")
        backend.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [backend.pre_tokenizer]), apart])


def _with_special_tokens(model: models.Model, files: ModelFiles) -> Tokenizer:
    backend = Tokenizer(model)
    backend.post_processor = token_names.bert_post_processor(files, backend.token_to_id)
    token_names.special_id(files, "unk", backend.token_to_id)
    specials = (token_names.special(files, role) for role in token_names.ROLES)
    backend.add_special_tokens([token for token in specials if backend.token_to_id(token) is not None])
    added, _ = token_names.added_tokens(files)
    token_names.refuse_added(files, [token for token in added if backend.token_to_id(token) is None])
    return backend


def _numbered(entries: Any) -> dict[str, int]:
    return {entry: id for id, entry in enumerate(entries)}
