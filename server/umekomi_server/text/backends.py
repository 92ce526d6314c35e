"""Building the `tokenizers` pipeline that turns words, or raw text, into ids."""

from __future__ import annotations

import re
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from umekomi_server.source import Source
from umekomi_shared.errors import SetupError


def own(source: Source) -> Tokenizer:
    """The tokenizer that came with the model."""
    file = source.encoder_folder + "tokenizer.json"
    if source.has(file):
        return Tokenizer.from_buffer(source.read(file))
    if source.wordpieces and source.config["model_type"] != "mpnet":
        entries, config = _numbered(source.wordpieces), source.tokenizer_config
        backend = _finished(models.WordPiece(entries, unk_token=_special(source, "unk")), source)
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=config.get("tokenize_chinese_chars", True),
            strip_accents=False if "が" in entries else config.get("strip_accents"),
            lowercase=config.get("do_lower_case", "A" not in entries),
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        return backend
    folder = source.on_disk(source.encoder_folder)
    if folder is None or not (any(folder.glob("*.model")) or any(folder.glob("vocab.*"))):
        raise SetupError(f"{source.name} has no tokenizer.json or vocab.txt")
    from transformers import AutoTokenizer

    converted = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if not hasattr(converted, "backend_tokenizer"):
        raise SetupError(f"the tokenizer of {source.name}, {type(converted).__name__}, is not supported")
    backend = converted.backend_tokenizer
    # Some releases of transformers drop SentencePiece's normalising, which turns wide letters into [UNK].
    if (file := folder / converted.vocab_files_names.get("vocab_file", "")).suffix == ".model" and file.is_file():
        charsmap = _sentencepiece_proto(file.read_bytes()).normalizer_spec.precompiled_charsmap
        if charsmap and "Precompiled" not in repr(backend.normalizer):
            backend.normalizer = _in_turn(backend.normalizer, normalizers.Precompiled(charsmap))
    return backend


def japanese(source: Source, entries: dict[str, int] | None = None) -> Tokenizer:
    """The subword step of BertJapaneseTokenizer. By default that is WordPiece, on white space only."""
    config = source.tokenizer_config
    kind = config.get("subword_tokenizer_type", "wordpiece") if config.get("do_subword_tokenize", True) else "word"
    if kind == "sentencepiece":
        return _sentencepiece(source)
    entries = entries or _numbered(source.wordpieces or ())
    if not entries:
        raise SetupError(f"{source.name} has no vocab.txt")
    model = models.WordPiece if kind == "wordpiece" else models.WordLevel
    backend = _finished(model(entries, unk_token=_special(source, "unk")), source)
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


def lower_case(backend: Tokenizer) -> None:
    """Lower-casing alone, which keeps dakuten."""
    backend.normalizer = _in_turn(normalizers.Lowercase(), backend.normalizer)


def make_literal(backend: Tokenizer) -> None:
    """Have it read a text whole, unpadded, and with any `[SEP]` in it as mere text."""
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True
    # That is not enough where the special tokens are also entries that the subword model itself can match.
    specials = [token.content for token in backend.get_added_tokens_decoder().values() if token.special]
    if openings := [f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in specials if len(token) > 1]:
        apart = pre_tokenizers.Split(Regex("|".join(openings)), "merged_with_previous")
        backend.pre_tokenizer = pre_tokenizers.Sequence([*filter(None, [backend.pre_tokenizer]), apart])


def _in_turn(*steps: Any) -> normalizers.Normalizer:
    """A tokenizer's own step may be None."""
    return normalizers.Sequence(list(filter(None, steps)))


def _sentencepiece_proto(data: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]


def _sentencepiece(source: Source) -> Tokenizer:
    proto = _sentencepiece_proto(source.read(source.encoder_folder + "spiece.model"))
    if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM:
        raise SetupError(f"spiece.model of {source.name} is not a unigram model, the only kind that is supported")
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    backend = _finished(models.Unigram(pieces, proto.trainer_spec.unk_id, proto.trainer_spec.byte_fallback), source)
    if charsmap := proto.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(charsmap)
    spaces = pre_tokenizers.Metaspace(prepend_scheme="always" if proto.normalizer_spec.add_dummy_prefix else "never")
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaces])
    return backend


def _finished(model: models.Model, source: Source) -> Tokenizer:
    backend = Tokenizer(model)
    specials = {role: _special(source, role) for role in ("cls", "sep", "unk", "pad", "mask")}
    ids: dict[str, Any] = {role: backend.token_to_id(token) for role, token in specials.items()}
    for role in ("cls", "sep", "unk"):
        if ids[role] is None:
            raise SetupError(f"the vocabulary of {source.name} has no {specials[role]}")
    backend.post_processor = processors.BertProcessing((specials["sep"], ids["sep"]), (specials["cls"], ids["cls"]))
    backend.add_special_tokens([token for role, token in specials.items() if ids[role] is not None])
    listed = (source.tokenizer_config.get("added_tokens_decoder") or {}).values()
    added = [*source.json(source.encoder_folder + "added_tokens.json"), *(token["content"] for token in listed)]
    # transformers finds these before it cuts words, which changes the words around them.
    if strangers := [token for token in added if backend.token_to_id(token) is None]:
        raise SetupError(f"{source.name} adds tokens to its vocabulary, such as {strangers[0]}; that is not supported")
    return backend


def _special(source: Source, role: str) -> str:
    named = source.json(source.encoder_folder + "special_tokens_map.json") | source.tokenizer_config
    token = named.get(f"{role}_token") or f"[{role.upper()}]"
    return token["content"] if isinstance(token, dict) else token


def _numbered(entries: Any) -> dict[str, int]:
    return {entry: id for id, entry in enumerate(entries)}
