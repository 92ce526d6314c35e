import contextlib
import shlex
import subprocess

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.corpus import SENTENCES, awkward_texts
from support.jumanpp_stand_in import transcripts
from support.processes import STAND_IN
from umekomi import ServerError, SetupError
from umekomi_server.text.segmenters import jumanpp_format
from umekomi_server.text.segmenters.jumanpp import Jumanpp


def without_blanks(text):
    return "".join(c for c in text if not c.isspace() and not (c < " " or "\x7f" <= c <= "\x9f"))


@pytest.fixture(scope="module", params=["installed", "rc3"])
def segmenter(request, jumanpp):
    with contextlib.closing(Jumanpp(jumanpp if request.param == "installed" else f"{STAND_IN} --as rc3", 30)) as child:
        yield child


@pytest.mark.parametrize("version", ["rc4", "rc3"])
@pytest.mark.parametrize("case", transcripts(), ids=lambda case: case["case"])
def test_the_stand_in_gives_the_recorded_output(case, version):
    text = case.get("stdin") or case["stdin_unit"] * case["stdin_repeats"] + "\n"
    run = subprocess.run([*shlex.split(STAND_IN), "--as", version], input=text.encode(), capture_output=True)
    assert run.stdout.decode() == case.get(f"stdout_{version}", case["stdout"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("あめを舐めながら作業をする。", ["あめ", "を", "舐め", "ながら", "作業", "を", "する", "。"]),
        ("# 見出し", ["#", "見出し"]),
        ("@猫と犬@家", ["@", "猫", "と", "犬", "@", "家"]),
        ("EOS", ["EOS"]),
        ('"猫"<犬>', ['"', "猫", '"', "<", "犬", ">"]),
        ("猫\r\n犬\x00猫\u2028犬\t猫 犬", ["猫", "犬"] * 3),
        ("", []),
        ("　", []),
    ],
)
def test_text_that_looks_like_markup_is_cut_as_text(segmenter, text, words):
    assert segmenter.words(["猫", text, "犬"]) == [["猫"], words, ["犬"]]


@given(st.lists(awkward_texts | st.text(max_size=30), max_size=5))
def test_no_character_is_lost_or_moved_to_another_text(segmenter, texts):
    words = segmenter.words(texts)
    assert ["".join(own) for own in words] == list(map(without_blanks, texts))
    assert [[morpheme.surface for morpheme in own] for own in segmenter.morphemes(texts)] == words
    assert segmenter.restarts == 0


@pytest.mark.parametrize("unit", ["猫だ。", "ア", "っ", "ー", "ａ", "漢", "あっー", "一", "１，", "😀", "α"])
def test_long_texts_and_long_runs_come_back_whole_in_little_memory(segmenter, unit):
    assert "".join(segmenter.words([unit * 3000])[0]) == unit * 3000
    assert segmenter.restarts == 0
    assert max(child.memory_info().data for child in jumanpp_processes()) < 1 << 30


def jumanpp_processes():
    return {child for child in psutil.Process().children() if "jumanpp" in " ".join(child.cmdline())}


def test_long_text_is_cut_at_sentence_ends(segmenter):
    assert segmenter.words(["吾輩は猫である。" * 2000]) == [["吾輩", "は", "猫", "である", "。"] * 2000]


def test_morphemes_have_readings_lemmas_and_parts_of_speech(segmenter):
    (morphemes,) = segmenter.morphemes(["あめを舐めながら作業をする。"])
    assert morphemes[2] == ("舐め", "なめ", "舐める", "動詞", "*")
    assert morphemes[4] == ("作業", "さぎょう", "作業", "名詞", "サ変名詞")


@pytest.mark.parametrize("fault", ["die", "hang", "skip", "garble"])
def test_a_line_that_breaks_it_fails_with_its_index_and_shifts_no_answer(fault):
    with contextlib.closing(Jumanpp(f"{STAND_IN} --{fault}-on 毒", 1.5)) as child:
        with pytest.raises(ServerError, match=r"texts\[2\] made Juman\+\+ fail"):
            child.words(["猫", "犬", "毒を", "家"])
        assert child.words(["犬", "猫"]) == [["犬"], ["猫"]]


def test_a_killed_child_is_replaced_and_its_work_done_again(jumanpp):
    with contextlib.closing(Jumanpp(jumanpp, 30)) as child:
        others = jumanpp_processes()
        before = child.words(SENTENCES)
        (process,) = jumanpp_processes() - others
        process.kill()
        assert child.words(SENTENCES) == before
        assert child.restarts == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{STAND_IN} --as v1", r"is Juman\+\+ 1"),
        (f"{STAND_IN} --as debian", "did not analyse a test sentence"),
        ("no-such-jumanpp", "--segmenter mecab-juman"),
    ],
)
def test_the_wrong_program_is_told_apart_at_start(command, message):
    with pytest.raises(SetupError, match=message):
        Jumanpp(command, 5)


@given(st.binary(max_size=80))
def test_garbage_is_never_taken_for_an_answer(garbage):
    for read in (jumanpp_format.read_words, jumanpp_format.read_morphemes):
        with pytest.raises(jumanpp_format.OutOfSyncError):
            read(garbage, "吾輩は猫である。", "吾輩は猫である。")
