import itertools
import json
import subprocess

import httpx
import numpy as np
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import checkpoints
from support.corpus import LONG, SENTENCES
from support.processes import UMEKOMI
from support.reference import assert_same
from umekomi import InputError
from umekomi_server import Embedder, Server

CAT, DOG = "吾輩は猫である。", "「犬が走る！」"
PARTS = [CAT, DOG, "猫", "、", " ", "\n", "ﾊﾞｽ", "か\u3099", "New York. ", "3.14", "😀", "\u200b", "a" * 30, "㍿"]
documents = st.lists(st.sampled_from(PARTS), max_size=60).map("".join)


@pytest.fixture(scope="module")
def default_model():
    """It has no segmenter, and a text's first piece differs from the same characters within a text."""
    with Embedder(precision="float32") as embedder:
        yield embedder


def check(bert, text, chunk_tokens, overlap=0, **options):
    found = bert.encode_chunks(text, chunk_tokens=chunk_tokens, overlap=overlap, **options)
    parts = [text[start:end] for start, end in found.spans]
    assert (found.spans[0][0], found.spans[-1][1]) == (0, len(text))
    for (start, end), (next_start, next_end) in itertools.pairwise(found.spans):
        assert next_start <= end < next_end and start <= next_start
        assert overlap or next_start == end
    assert max(len(one.ids) for one in bert.tokenize(parts, prompt=options.get("prompt"))) <= chunk_tokens
    assert_same(found.vectors, bert.encode(parts, **options))
    return parts


@given(documents, st.integers(12, 40), st.integers(0, 6), st.booleans())
def test_spans_cover_the_text_and_each_vector_is_encodes(embedder, default_model, text, tokens, overlap, is_mecab):
    check(embedder if is_mecab else default_model, text, tokens, overlap)


@pytest.mark.parametrize(
    "options", [{"pooling_strategy": "CLS", "pooling_layer": 1}, {"prompt": "猫: ", "dimensions": 8}]
)
def test_it_takes_encodes_options(client, options):
    assert len(check(client, LONG, 40, **options)) > 2


def test_it_cuts_at_sentence_ends_then_at_commas_then_between_words(tiny, embedder):
    def tokens(text):
        return len(tiny.tokenizer(text)["input_ids"])

    assert check(embedder, CAT + DOG + CAT + CAT, tokens(CAT + DOG) + 2) == [CAT + DOG, CAT + CAT]
    assert check(embedder, "猫が走る、" * 3, tokens("猫が走る、" * 2) + 1) == ["猫が走る、" * 2, "猫が走る、"]
    assert all(part.count("東京") * 2 == len(part) for part in check(embedder, "東京" * 30, 9))


def test_quotations_titles_and_white_space_end_no_chunk(default_model):
    sentences = ["雨が降っている。", "「行くの？」と彼は聞いた。", "It is raining now. ", "Ask Dr. Jones about it."]
    assert check(default_model, "".join(sentences), 13) == sentences
    assert len(check(default_model, " " * 300 + CAT + "\n" * 300 + CAT * 3, 12)) == 4


def test_overlap_repeats_whole_sentences_where_they_fit(tiny, embedder):
    size = len(tiny.tokenizer.tokenize(CAT))
    found = embedder.encode_chunks(CAT * 7, chunk_tokens=3 * size + 2, overlap=size + 1)
    assert found.spans == [(0, 24), (16, 40), (32, 56)]


def test_a_chunk_is_never_more_than_the_model_reads(embedder):
    assert embedder.encode_chunks(LONG).spans == embedder.encode_chunks(LONG, chunk_tokens=64).spans


@pytest.mark.parametrize("overlap", [0, 20])
def test_a_text_that_the_tokenizers_share_gives_what_one_process_gives(client, embedder, overlap):
    text = "".join(SENTENCES) * (30_000 // len("".join(SENTENCES)))
    parts = check(client, text, 60, overlap)
    spans = embedder.encode_chunks(text, chunk_tokens=60, overlap=overlap).spans
    assert parts == [text[start:end] for start, end in spans]


def test_a_prompt_that_begins_a_document_goes_before_every_chunk(tmp_path):
    checkpoints.bert_folder(tmp_path / "ruri-base")
    with Embedder(tmp_path / "ruri-base", precision="float32") as embedder:
        text = "文章: " + CAT * 6
        found = embedder.encode_chunks(text, chunk_tokens=24)
        parts = [text[start:end].removeprefix("文章: ") for start, end in found.spans]
        assert len(parts) > 1
        assert_same(found.vectors, embedder.encode(parts, prompt_name="document"))


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        ([CAT, [CAT, DOG]], {}, r"texts\[1\] is a pair"),
        ([CAT], {"overlap": 33}, "half of a chunk's 64"),
        ([CAT], {"pooling_strategy": "NONE"}, "one vector"),
        ([CAT], {"overflow": "truncate"}, "no option 'overflow'"),
        ([LONG], {"chunk_tokens": 8, "prompt": CAT * 2}, "room for 0"),
    ],
)
def test_bad_input_is_named(client, texts, options, message):
    with pytest.raises(InputError, match=message):
        client.encode_chunks(texts, **options)


def test_http_and_the_command_line_give_the_same(tiny, tmp_path):
    texts = [" " + CAT * 9, CAT, DOG * 3]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    with Server(tiny.folder, precision="float32", http_port=0) as server, server.client() as client:
        assert client.encode_chunks([]) == []
        expected = client.encode_chunks(texts, chunk_tokens=20, overlap=4)
        body = {"texts": texts, "chunk_tokens": 20, "overlap": 4}
        results = [httpx.post(f"{server.http_url}/api/encode_chunks", json=body).json()["results"]]
        for name in ("out.jsonl", "out.parquet"):
            flags = ["--chunk-tokens", "20", "--overlap", "4", "--server", server.address, "-o", tmp_path / name]
            subprocess.run([UMEKOMI, "encode-chunks", tmp_path / "in.txt", *flags], check=True)
    results += [[json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]]
    results += [pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()]
    for rows in results:
        assert [list(map(tuple, row["spans"])) for row in rows] == [one.spans for one in expected]
        assert_same([np.array(row["vectors"]) for row in rows], [one.vectors for one in expected])
