"""Files as people save them."""

import json
import sys

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.corpus import SENTENCES
from umekomi import InputError
from umekomi.files.tables import Column, Layout, Table, text_column

ROWS = [["007", "吾輩は猫である。"], ["NA", '彼は"はい"と言い,\n帰った;'], ["3", ""], ["1e3", "ﾊﾞｽが来た"]]
CSV = 'id,text\n007,吾輩は猫である。\nNA,"彼は""はい""と言い,\n帰った;"\n3,\n1e3,ﾊﾞｽが来た\n'


def separated(mark):
    return CSV.replace(",", mark).replace(f"言い{mark}", "言い,")


def read(path, content=None, column=None, ids="id", **layout):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    columns = [*([Column("--id-column", ids)] if ids else []), text_column("--column", column)]
    return [cells for _, cells in Table(path, columns, Layout(**layout))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp932", "euc_jp", "utf-16", "utf-16-le"])
@pytest.mark.parametrize(
    "content",
    [
        CSV,
        CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        separated(";"),
        separated("\t"),
        "sep=;\n" + separated(";"),
        "レビュー\n\n作成日,2024\n" + CSV,
        "一覧,\n,\n" + CSV + ",\n\n",
        CSV.replace("id,text", " ＩＤ,Ｔｅｘｔ "),
        CSV.removesuffix("\n"),
    ],
    ids=range(10),
)
def test_every_way_of_saving_a_csv_gives_the_same_rows(tmp_path, content, encoding):
    assert read(tmp_path / "in.csv", content.encode(encoding)) == ROWS


@given(
    st.lists(st.sampled_from(SENTENCES), min_size=1, max_size=3),
    st.sampled_from(["utf-8", "cp932", "euc_jp", "utf-16"]),
)
def test_short_text_files_are_read_in_their_own_encoding(tmp_path_factory, lines, encoding):
    lines = [line for line in lines if len(line) > 1] or SENTENCES[:1]
    path = tmp_path_factory.getbasetemp() / "short.txt"
    assert read(path, "\n".join(lines).encode(encoding), ids=None) == [[line] for line in lines]


@pytest.mark.parametrize(
    ("lines", "encoding"),
    [
        (["猫", "犬", "鳥", "魚"], "utf-8"),
        (["吾輩は猫である。", "名前はまだ無い。"], "iso2022_jp"),
        (["東京", "大阪"], "cp932"),
        (["東京", "大阪"], "euc_jp"),
        (["ﾊﾞｽ", "ﾀｸｼｰ", "ﾈｺ"], "cp932"),
        (["駅のホームに停まっている電車に人々が乗り降りしています。", "髙橋さんの①番"], "cp932"),
    ],
)
def test_files_with_few_clues_to_their_encoding(tmp_path, lines, encoding):
    content = "".join(f"{line}\n" for line in lines).encode(encoding)
    assert read(tmp_path / "in.txt", content, ids=None) == [[line] for line in lines]


@pytest.mark.parametrize("encoding", ["utf-8", "cp932", "euc_jp", "iso2022_jp", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r"])
@pytest.mark.parametrize("shift", ["", "a", "ab"])
def test_a_file_larger_than_the_sample_is_read_whole(tmp_path, encoding, line_end, shift):
    lines = [shift + "猫", *["吾輩は猫である。", "名前はまだ無い。"] * 9000]
    assert read(tmp_path / "in.txt", line_end.join(lines).encode(encoding), ids=None) == [[line] for line in lines]


def test_json_lines_parquet_and_xlsx_give_the_same_rows(tmp_path):
    records = [{"id": id, "text": text or None} for id, text in ROWS]
    assert read(tmp_path / "in.jsonl", "\n\n".join(map(json.dumps, records))) == ROWS
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "in.parquet")
    assert read(tmp_path / "in.parquet") == ROWS
    book = openpyxl.Workbook()
    for row in [["一覧"], [], ["ID", "Text"], [7, ROWS[0][1]], ROWS[1], [3, None], ROWS[3]]:
        book.active.append(row)
    book.active["A4"].number_format = "000"
    book.create_sheet("empty")
    book.save(tmp_path / "in.xlsx")
    assert read(tmp_path / "in.xlsx") == ROWS
    book.create_sheet("other").append(["note"])
    book.save(tmp_path / "in.xlsx")
    with pytest.raises(InputError, match="--sheet: Sheet, other"):
        read(tmp_path / "in.xlsx")
    assert read(tmp_path / "in.xlsx", sheet="Sheet") == ROWS


def test_a_line_of_text_is_cut_only_at_line_ends(tmp_path):
    assert read(tmp_path / "in.txt", '"猫", 犬\u2028鳥 \n \n魚', ids=None) == [['"猫", 犬\u2028鳥'], ["魚"]]


def test_flags_settle_what_is_not_clear(tmp_path):
    assert read(tmp_path / "in.csv", "1;猫\n2;犬\n", column="2", ids="1", no_header=True) == [["1", "猫"], ["2", "犬"]]
    assert read(tmp_path / "in.tsv", 'id\ttext\n1\t"猫"だ\n', no_quotes=True) == [["1", '"猫"だ']]
    assert read(tmp_path / "in.txt", "café".encode("latin-1"), ids=None, encoding="latin-1") == [["café"]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("in.csv", "題,内容\n一,猫\n", "not clear; with --column, choose one of '題', '内容'"),
        ("in.csv", "text,本文\n一,猫\n", "not clear"),
        ("in.csv", "猫\n犬\n", "--no-header"),
        ("in.csv", "text\n猫\n犬,鳥\n", "row 3 has 2 cells where 1 are expected"),
        ("in.csv", 'text\n猫\n"犬\n鳥\n', "row 3 has a stray or unclosed quote"),
        ("in.txt", "id\ttext\n1\t猫\n", "looks like a table"),
        ("in.txt", "猫\n".encode() * 70_000 + "犬".encode("cp932"), "is not utf-8; name its encoding"),
        ("in.jsonl", '{"text": "猫"}\n{"text":\n', "line 2 is not a JSON object"),
        ("in.jsonl", '{"text": ["猫"]}', "row 1 has a list in the column text"),
        ("in.xlsx", "text\n猫\n", "can't be read as xlsx"),
        ("in.xls", "", ".xls files are not read"),
        ("absent.txt", None, "No such file"),
    ],
    ids=range(12),
)
def test_what_cannot_be_read_surely_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read(tmp_path / name, content, ids=None)


def test_a_missing_reader_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r'pip install ".\[files\]"'):
        read(tmp_path / "in.xlsx", b"")
