"""Every family with a SentencePiece vocabulary gets that library's own ids, with spans in the text as it was typed."""

import json
import re
import shutil
import unicodedata
from pathlib import Path
from types import SimpleNamespace

import pytest
import sentencepiece
import transformers
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from support import checkpoints, reference
from support.checkpoints import write_json
from support.corpus import SENTENCES
from umekomi import SetupError
from umekomi_server import Embedder, Server
from umekomi_server.settings import DEFAULT_MODEL
from umekomi_server.spec.tokens import ID_MASK, as_array
from umekomi_shared.options import Options

LINES = [*SENTENCES, "バスでデパートへ行く", "New York 1.5 ガイドブック", "株式 会社 [ CLS ] < s >"]
PARTS = [
    "ﾊﾞｽ", "ﾃﾞﾊﾟｰﾄ", "ｶﾞｲﾄﾞﾌﾞｯｸ", "ﾞ", "ｳﾞ", "か\u3099", "ハ\u309aス", "\u3099", "e\u0301", "バスで", "へ行く。", "吾輩は猫",
    "Ｎｅｗ", "York", "１．５", "㍿", "ﷺ", "①", "𠮷", "鸚鵡", "😀", " ", "  ", "　", "\t", "\r\n", "\u200b", "\x01",
    "[SEP]", "[MASK]", "</s>", "<unk>",
]  # fmt: skip
mixed_texts = st.lists(st.sampled_from(PARTS), max_size=8).map("".join)
NO_LETTER = re.compile(r"[▁\s\x01]")
FAIRSEQ = {"unk_id": 0, "bos_id": 1, "eos_id": 2, "pad_id": -1, "control_symbols": []}
FAIRSEQ |= {"unk_piece": "<unk>", "bos_piece": "<s>", "eos_piece": "</s>"}
KU_NLP = {"bos_id": 1, "eos_id": 2, "unk_id": 3, "byte_fallback": True, "vocab_size": 500}
JAPANESE = {"word_tokenizer_type": "basic", "do_word_tokenize": False, "subword_tokenizer_type": "sentencepiece"}
# Each family's file, tokenizer_config.json, kind of model, and the options that its vocabulary was trained with.
FAMILIES = {
    "LUKE": ("sentencepiece.bpe.model", {"tokenizer_class": "MLukeTokenizer"}, "Luke", FAIRSEQ),
    "XLM-RoBERTa": ("sentencepiece.bpe.model", {}, "XLMRoberta", FAIRSEQ),
    "Waseda": ("spiece.model", {"tokenizer_class": "AlbertTokenizer", "unk_token": "[UNK]"}, "Roberta", KU_NLP),
    "ALBERT, BPE": ("spiece.model", {"keep_accents": True, "do_lower_case": False}, "Albert", {"model_type": "bpe"}),
    "DeBERTa": ("spm.model", {"tokenizer_class": "DebertaV2Tokenizer"}, "DebertaV2", KU_NLP),
    "DeBERTa, lower case": ("spm.model", {"do_lower_case": True}, "DebertaV2", {}),
    "BertJapanese": ("spiece.model", JAPANESE, "Bert", {}),
}


def add_model(folder, kind, vocab_size):
    changes = {"entity_vocab_size": 4} if kind == "Luke" else {}
    shape = {"num_hidden_layers": 1, "hidden_size": 16, "pad_token_id": 0, "max_position_embeddings": 512}
    checkpoints.generated(getattr(transformers, f"{kind}Model"), vocab_size, **shape, **changes).save_pretrained(folder)


def with_fairseq_ids(pieces):
    return lambda text: [0, *(id + 1 if id else 3 for id in pieces.encode(text)), 2]


def with_bert_ids(pieces):
    return lambda text: [pieces.piece_to_id("[CLS]"), *pieces.encode(text), pieces.piece_to_id("[SEP]")]


def write_conversion(folder, pieces, normalizer, split=True):
    """tokenizer.json as transformers 4 wrote it, with byte fallback off, or with `split` false as Ruri v3 has it."""
    entries = [(pieces.id_to_piece(id), pieces.get_score(id)) for id in range(len(pieces))]
    tokenizer = Tokenizer(models.Unigram(entries, pieces.unk_id(), byte_fallback=not split))
    tokenizer.add_special_tokens(checkpoints.SPECIALS)
    if normalizer:
        tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always" if split else "never", split=split)
    tokenizer.post_processor = processors.BertProcessing(*((name, pieces[name]) for name in ("[SEP]", "[CLS]")))
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def precompiled(pieces):
    proto = sentencepiece_model_pb2.ModelProto.FromString(pieces.serialized_model_proto())
    charsmap = normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap)
    return normalizers.Sequence([normalizers.Strip(), charsmap, normalizers.Replace(Regex(" {2,}"), " ")])


def build(name, folder):
    """The library's own processor, and the ids that the family's authors make of a text with it."""
    if name.startswith("default"):
        found = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.model"]))
        for file in ["tokenizer.json", "tokenizer_config.json", *["sentencepiece.bpe.model"] * (name == "default")]:
            shutil.copyfile(found / file, folder / file)
        add_model(folder, "Bert", 250_037)
        pieces = sentencepiece.SentencePieceProcessor(str(found / "sentencepiece.bpe.model"))
        return pieces, with_fairseq_ids(pieces)
    if name == "Ruri v3":
        exact = {"normalization_rule_name": "identity", "add_dummy_prefix": False, "remove_extra_whitespaces": False}
        pieces = checkpoints.sentencepiece_model(folder / "tokenizer.model", LINES, **KU_NLP, **exact)
        write_conversion(folder, pieces, None, split=False)
        add_model(folder, "ModernBert", len(pieces))
        return pieces, with_bert_ids(pieces)
    file, config, kind, options = FAMILIES[name.partition(" + ")[0]]
    pieces = checkpoints.sentencepiece_model(folder / file, LINES, **options)
    write_json(folder / "tokenizer_config.json", config)
    add_model(folder, kind, len(pieces) + 2)
    if " + " in name:
        write_conversion(folder, pieces, normalizers.NFC() if "no normaliser" in name else precompiled(pieces))
    if name.endswith("alone"):
        (folder / file).unlink()
    ids_of = (with_fairseq_ids if options is FAIRSEQ else with_bert_ids)(pieces)
    return pieces, (lambda text: ids_of(text.lower())) if config.get("do_lower_case") else ids_of


CONVERTED = [f"DeBERTa + tokenizer.json{more}" for more in ("", " alone", " with no normaliser")]


@pytest.fixture(scope="module", params=[*FAMILIES, *CONVERTED, "Ruri v3", "default", "default, tokenizer.json alone"])
def family(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    pieces, ids_of = build(request.param, folder)
    with Embedder(folder, segmenter="none") as embedder:
        yield SimpleNamespace(embedder=embedder, pieces=pieces, ids_of=ids_of, lowers="lower" in request.param)


@given(st.lists(mixed_texts, min_size=1, max_size=3))
def test_the_ids_are_sentencepieces_own(family, texts):
    embedder, texts = family.embedder, texts * 6
    expected = [family.ids_of(text.strip()) for text in texts]
    assert [result.ids for result in embedder.tokenize(texts)] == expected
    # `encode` reads no spans, by another way.
    framed = embedder.tokenizer.encode(texts, embedder.pipeline.plan_of(Options().packed).text_options)
    assert [(as_array(tokens) & ID_MASK).tolist() for tokens in framed] == expected


@given(mixed_texts)
def test_each_span_holds_the_characters_that_its_piece_came_from(family, text):
    def letters(part):
        return NO_LETTER.sub("", family.pieces.normalize(part.lower() if family.lowers else part))

    result, groups = family.embedder.tokenize(text), []
    for word, (start, end) in zip(result.words, result.spans):
        data = bytes([int(word[1:-1], 16)]) if word.startswith("<0x") else word.replace("▁", "").encode()
        if groups and start < groups[-1][1]:  # pieces of one character, such as ㍿
            groups[-1][1:] = end, groups[-1][2] + data
        else:
            groups.append([start, end, data])
    for start, end, data in groups:
        assert NO_LETTER.sub("", data.decode()) == letters(text[start:end]) or b"<unk>" in data or b"[UNK]" in data
    assert "".join(letters(text[start:end]) for start, end, _ in groups) == letters(text.strip())


def test_the_default_model_reads_half_width_and_decomposed_kana_as_the_usual_ones():
    usual = "バスでデパートへ行く"
    texts = [usual, "ﾊﾞｽでﾃﾞﾊﾟｰﾄへ行く", unicodedata.normalize("NFD", usual)]
    with Embedder() as embedder:
        reference.assert_same(embedder.encode(texts), [embedder.encode(usual)] * 3)
        result = embedder.tokenize(" ﾊﾞｽで")
        assert list(zip(result.words, result.spans)) == [("▁", (1, 1)), ("バス", (1, 4)), ("で", (4, 5))]


@pytest.mark.parametrize("name", ["LUKE", "DeBERTa"])
def test_a_pair_is_framed_as_the_family_frames_it(tmp_path, name):
    _, ids_of = build(name, tmp_path)
    first, second = ids_of("猫"), ids_of("バス")
    with Embedder(tmp_path) as embedder:
        assert embedder.tokenize([("猫", "バス")])[0].ids == [*first, *[2] * (name == "LUKE"), *second[1:]]


def test_added_tokens_are_found_first_and_special_ones_stay_text(tmp_path):
    pieces = checkpoints.sentencepiece_model(tmp_path / "spm.model", LINES, user_defined_symbols=["[EXTRA]"])
    tokenizer = write_conversion(tmp_path, pieces, precompiled(pieces))
    tokenizer.add_special_tokens(["[EXTRA]"])
    tokenizer.add_tokens(["図書", "図書館員"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    add_model(tmp_path, "DebertaV2", len(pieces) + 2)
    with Embedder(tmp_path) as embedder:
        result = embedder.tokenize("猫は図書館員だ")
        assert result.ids == tokenizer.encode("猫は図書館員だ").ids
        assert result.spans[result.words.index("図書館員")] == (2, 6)
        assert pieces["[EXTRA]"] not in embedder.tokenize("猫[EXTRA]").ids


def test_a_sentencepiece_file_left_over_from_another_vocabulary_is_not_used(tmp_path):
    _, ids_of = build("DeBERTa + tokenizer.json", tmp_path)
    checkpoints.sentencepiece_model(tmp_path / "spm.model", SENTENCES[:3])
    with Embedder(tmp_path) as embedder:
        assert embedder.tokenize("ﾊﾞｽで学校へ").ids == ids_of("ﾊﾞｽで学校へ")


def test_a_tokenizer_whose_special_tokens_cannot_be_told_is_refused(tmp_path):
    folder = tmp_path / "rinna"
    pieces = checkpoints.sentencepiece_model(folder / "spiece.model", LINES)
    add_model(folder, "Roberta", len(pieces))
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "T5Tokenizer"})
    with pytest.raises(SetupError, match=r"rinna has only spiece.model.*T5.*add its authors' tokenizer.json"):
        Embedder(folder)
    write_conversion(folder, pieces, precompiled(pieces))
    write_json(
        folder / "tokenizer.json", json.loads((folder / "tokenizer.json").read_bytes()) | {"post_processor": None}
    )
    with pytest.raises(SetupError, match=r"rinna puts no special token before a text.*post_processor"):
        Embedder(folder)


def test_a_classifier_that_release_0_1_trained_on_luke_keeps_the_ids_that_it_learnt(tmp_path):
    _, ids_of = build("LUKE", tmp_path)
    write_json(
        tmp_path / "entity_vocab.json", {name: id for id, name in enumerate(["[PAD]", "[UNK]", "[MASK]", "[MASK2]"])}
    )
    add_model(tmp_path, "Luke", 300)
    learnt = transformers.AutoTokenizer.from_pretrained(tmp_path).backend_tokenizer.encode("吾輩は猫").ids
    record = {"segmenter": "none", "normalization": "none", "lower_case": False, "max_length": 64}
    for version, expected in ((1, learnt), (2, ids_of("吾輩は猫"))):
        write_json(tmp_path / "umekomi.json", {"format": version, **record})
        with Embedder(tmp_path) as embedder:
            assert embedder.tokenize("吾輩は猫").ids == expected


def test_white_space_around_a_text_is_no_part_of_it_even_where_the_model_keeps_spaces(tmp_path):
    _, ids_of = build("Ruri v3", tmp_path)
    assert ids_of("猫 ") != ids_of("猫")
    padded = ["猫 ", " 猫", "　猫\r\n"]
    with Server(tmp_path) as server, server.client() as client:
        for options in ({}, {"prompt": "バス "}):
            reference.assert_same(client.encode(padded, **options), [client.encode("猫", **options)] * 3)
            assert [result.spans for result in client.encode_words(padded, **options)] == [[(0, 1)], [(1, 2)], [(1, 2)]]
        assert client.tokenize("猫 犬 ", prompt="バス ").ids == ids_of("バス 猫 犬")
        (pair,) = client.tokenize([(" 猫 ", "  犬\n")])
        assert (pair.ids, pair.spans) == (ids_of("猫") + ids_of("犬")[1:], [(1, 2), (2, 3)])


@pytest.mark.parametrize("segmenter", ["jumanpp", "mecab-juman"])
def test_a_space_is_a_word_to_a_model_that_learnt_it_as_one(tmp_path, jumanpp, segmenter):
    """As with ku-nlp's DeBERTa: Juman++ printed U+3000 for each space, and its normaliser keeps that."""
    lines = [*LINES, "猫 　 犬 　 　 バス", "　 が 　 の"]
    pieces = checkpoints.sentencepiece_model(tmp_path / "spm.model", lines, normalization_rule_name="identity")
    add_model(tmp_path, "DebertaV2", len(pieces))
    text, words = " 猫 犬　 ﾊﾞｽ\n猫 ", ["猫", "　", "犬", "　", "　", "バス", "猫"]
    with Embedder(tmp_path, segmenter=segmenter, jumanpp=jumanpp) as embedder:
        result = embedder.tokenize(text)
        assert result.words == words == [morpheme.surface for morpheme in result.morphemes]
        assert result.ids == [2, *pieces.encode(" ".join(words)), 3]
        assert [text[start:end] for start, end in result.spans] == ["猫", " ", "犬", "　", " ", "ﾊﾞｽ", "猫"]
        given = embedder.encode([words, ["猫 犬", "　", " ", "バス", "猫"]], is_tokenized=True)
        reference.assert_same(given, [embedder.encode(text)] * 2)


@pytest.mark.parametrize("name", ["Waseda", "DeBERTa"])
def test_a_segmenter_does_not_part_a_dakuten_from_its_kana(tmp_path, jumanpp, name):
    _, ids_of = build(name, tmp_path)
    with Embedder(tmp_path, segmenter="jumanpp", jumanpp=jumanpp) as embedder:
        usual, *others = embedder.tokenize(["バスが来た", "ﾊﾞｽが来た", unicodedata.normalize("NFD", "バスが来た")])
    assert [result.ids for result in others] == [ids_of(" ".join(usual.words))] * 2
    assert [result.spans[0] for result in others] == [(0, 3)] * 2
