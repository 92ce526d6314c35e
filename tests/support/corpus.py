"""Sentences for tests, and the public data where it is at hand."""

import json
import os
import random
from pathlib import Path

import pytest
from hypothesis import strategies as st

SENTENCES = [
    "吾輩は猫である。",
    "バスが来た。",
    "パスが来た。",
    "あめを舐めながら作業をする。",
    "今日は朝から雨が降っている。",
    "学校の図書館で本を三冊借りました。",
    "東京駅から新幹線に乗って京都へ行く。",
    "この映画はとても面白かったので、もう一度見たい。",
    "犬",
    "明日の会議は午後３時に始まります。",
    "彼女はコーヒーよりも紅茶が好きだ。",
    "子どもたちが公園でサッカーをしている。",
]
LONG = "".join(SENTENCES[:8]) * 6

_FRAGMENTS = [
    *SENTENCES[:4], "ｶﾞｲﾄﾞﾌﾞｯｸ", "ﾊﾟ", "ﾞ", "か\u3099", "は\u309a", "\u3099", "👨\u200d👩\u200d👧", "😀", "𠮷",
    "(^ ^)", "（＾　＾）", "\x00", "\r\n", "\t", "\x85", "\u2028", "\x7f", " ", "　", "\xa0", "https://example.com/a?b=1#c",
    "# ", "@ ", "EOS",
    '"', "<", "\\", "[SEP]", "</s>", "㍿", "①", "e\u0301", "New York", "１．５", "そのままでっ", "ア" * 150, "っ" * 150,
    "w" * 150, "ー" * 70, "漢" * 150, "9" * 150,
]  # fmt: skip
awkward_texts = st.lists(st.sampled_from(_FRAGMENTS), max_size=8).map("".join)


def distinct(count, seed=0):
    chooser = random.Random(seed)
    return [f"{number}番、{chooser.choice(SENTENCES)}" for number in range(count)]


def again(texts, times):
    """The texts so many times, each time with more spaces inside. They give the same tokens, and yet are all sent."""
    return [text.replace("、", "、" + " " * turn, 1) for turn in range(times) for text in texts]


def data(name):
    if not os.environ.get("UMEKOMI_DATA"):
        pytest.skip("needs the public data: set UMEKOMI_DATA")
    return Path(os.environ["UMEKOMI_DATA"], name)


def json_lines(name):
    return [json.loads(line) for line in data(name).read_bytes().splitlines()]


def jsts_sentences():
    return [row[side] for row in json_lines("jglue/jsts-valid.jsonl") for side in ("sentence1", "sentence2")]


def jsquad_paragraphs():
    articles = json.loads(data("jglue/jsquad-valid.json").read_bytes())["data"]
    return [part["context"].partition(" [SEP] ")[2] for article in articles for part in article["paragraphs"]]
