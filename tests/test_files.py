"""Files as people save them."""

import csv
import gzip
import io
import json
import sys
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.corpus import SENTENCES
from umekomi import InputError
from umekomi.files.inputs import InputFile
from umekomi.files.layout import Layout
from umekomi.files.tables import Column, Table, text_column

ROWS = [["007", "吾輩は猫である。"], ["NA", '彼は"はい"と言い,\n帰った;'], ["3", ""], ["1e3", "ﾊﾞｽが来た"]]
CSV = 'id,text\n007,吾輩は猫である。\nNA,"彼は""はい""と言い,\n帰った;"\n3,\n1e3,ﾊﾞｽが来た\n'


def separated(mark):
    return CSV.replace(",", mark).replace(f"言い{mark}", "言い,")


def read(path, content=None, column=None, ids="id", **layout):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    columns = [*([Column("--id-column", ids)] if ids else []), text_column("--column", column)]
    return [cells for _, cells in Table(InputFile.local(path), columns, Layout(**layout))]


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
    assert read(tmp_path / "in.tsv", 'id\ttext\n1\t"猫"だ\n', quotes=False) == [["1", '"猫"だ']]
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
        ("in.txt", "猫\n".encode() * 70_000 + "犬".encode("cp932"), "can't be read as utf-8 beyond line .*--encoding"),
        ("in.jsonl", '{"text": "猫"}\n{"text":\n', "line 2 is not a JSON object"),
        ("in.jsonl", '{"text": ["猫"]}', "row 1 has a list in the column text"),
        ("in.json", '[{"text": "猫"}, {"text": "犬"', "item 2 of the array is not valid JSON, or the file is cut"),
        ("in.json", '["猫"] ["犬"]', "something follows the JSON array"),
        ("in.json", '[["猫"]]', "item 1 is not a JSON object or string"),
        ("in.tar.gz", "", ".tar files are not read"),
        ("in.xlsx", "text\n猫\n", "can't be read as xlsx"),
        ("in.xls", "", ".xls files are not read"),
        ("absent.txt", None, "No such file"),
    ],
    ids=range(16),
)
def test_what_cannot_be_read_surely_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read(tmp_path / name, content, ids=None)


def test_a_missing_reader_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r'pip install ".\[files\]"'):
        read(tmp_path / "in.xlsx", b"")


def workbook(path, rows, merged=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    if merged:
        book.active.merge_cells(merged)
    book.save(path)
    return path


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("rows", "header"),
    [
        (["id,コメント,種別", "1,猫,質問", "2,犬,レビュー", "3,鳥,質問"], 1),
        (["id,コメント,種別", "a,猫,レビュー", "b,犬,質問"], 1),
        (["id,コメント,種別", ",,", "a,猫,レビュー", "b,犬,質問"], 1),
        ([",コメント,種別", "a,猫,レビュー", "b,犬,質問"], 1),
        (["コメント", "猫", "レビュー", "犬"], 1),
        (["レビュー,,", "No,コメント,星", "1,猫,5", "2,犬,3"], 2),
        ([",レビュー,", "No,コメント,星", "1,猫,5", "2,犬,3"], 2),
        (["レビュー,", "コメント,種別", "猫,質問", "犬,質問"], 2),
        (["一覧,,", "種別,レビュー,", ",,", "No,コメント,星", "1,猫,5", "2,犬,3"], 4),
        (["No,レビュー,,星", ",題,コメント,", "1,猫,猫だ,5", "2,犬,犬だ,3"], 2),
    ],
    ids=range(10),
)
def test_a_cell_that_equals_a_usual_name_never_makes_its_row_the_header(tmp_path, suffix, rows, header):
    path = tmp_path / f"in.{suffix}"
    if suffix == "xlsx":
        workbook(path, [[cell or None for cell in row.split(",")] for row in rows], "A1:C1" * (rows[0] == "レビュー,,"))
    else:
        path.write_text("\n".join(rows), "utf-8")
    names = rows[header - 1].split(",")
    with pytest.raises(InputError, match=f"not clear; with --column, choose one of {', '.join(map(repr, names))};"):
        read(path, ids=None)
    with pytest.raises(InputError, match="no columns named 'レビュー'"):
        read(path, column="レビュー", ids=None)
    texts = [row.split(",")[names.index("コメント")] for row in rows[header:]]
    assert read(path, column="コメント", ids=None) == [[text] for text in texts if text]


@pytest.mark.parametrize(
    "content",
    [
        ",text\n0,猫\n1,犬\n",
        ",text\na,猫\nb,犬\n",
        "text,\n猫,\n犬,\n",
        "id,text,\n1,猫,メモ\n2,犬,メモ\n",
        "id,text,memo\n1,猫\n2,犬,メモ\n",
        "id,text,memo\n1,猫,,\n2,犬,メモ,\n",
        "id,text,memo,\n1,猫,,\n2,犬,メモ,\n",
        "id,text,memo,\n1,猫,\n2,犬,メモ\n",
        "一覧,\ntext,memo\n猫,\n犬,\n",
        "レビュー,,,\nNo,text,2023,2024\n1,猫,5,5\n2,犬,3,3\n",
        "text,2024\n猫,5\n犬,なし\n",
        "作成日,2024/4/1\ntext,label\n猫,良い\n犬,悪い\n",
        "一覧, 2024年\nid;text\n1;猫\n2;犬\n",
        ",,単位:円\nid,text,価格\n1,猫,100\n2,犬,200\n",
        "text\n\n猫\n犬\n",
        "id,text,\n1,猫,\n2,犬",
    ],
    ids=range(16),
)
def test_indexes_notes_and_trailing_separators_leave_the_texts_as_they_are(tmp_path, content):
    assert read(tmp_path / "in.csv", content, ids=None) == [["猫"], ["犬"]]


@pytest.mark.parametrize(
    ("content", "message", "header"),
    [
        ("一覧\ntext\n猫\n", "if row 1 is not the header, pass --header-row", 2),
        ("レビュー\n\ntext\n猫\n", "rows 1 and 3 could each be the header; pass --header-row", 3),
        ("id,text,\na,猫,レビュー\n,,\nb,,質問\n", "rows 1 and 2 could each be the header", 1),
        ("text,\n猫,要確認\n犬,\n鳥,\n", "if the header is row 1 and not row 2, pass --header-row 1", 1),
        (",,text\na,x,猫\na,y,犬\nb,x,鳥\n", "if the header is row 1 and not row 2, pass --header-row 1", 1),
        ("レビュー,集計表\nNo,文章\n1,猫\n2,犬\n", "rows 1 and 2 could each be the header", 2),
        ("レビュー,2024年度,山田\nNo,文章,星\n1,猫,5\n2,犬,1\n", "rows 1 and 2 could each be the header", 2),
    ],
    ids=range(7),
)
def test_where_the_shape_does_not_show_the_header_the_user_names_it(tmp_path, content, message, header):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "in.csv", content, ids=None)
    assert read(tmp_path / "in.csv", ids=None, header_row=header)[0] == ["猫"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text,memo\n1,価格は1,980円でした,\n2,猫,\n", "row 2 has 4 cells where 3 are expected"),
        ("id,text,memo\n1,価格は1,980円でした,\n", "row 2 has 4 cells where 3 are expected"),
        ("id,text,memo\n" + "2,猫,\n" * 99 + "1,価格は1,980円でした,\n", "row 101 has 4 cells where 3"),
        ("id,text,memo,\n2,猫,,\n1,価格は1,980円でした,,\n", "row 3 has 5 cells where 4"),
        ("id,text,memo\n2,猫,,\n1,価格は1,980円でした,,\n", "row 3 has 5 cells where 4"),
        ("id,text,\n2,猫\n1,価格は1,980円でした\n", "row 3 has 3 cells where 2"),
        ("id,text\n1,猫が\n走った\n2,犬\n", "row 3 has 1 of 2 cells and seems to go on from row 2"),
        ("id,text,星\n1,猫が\n走った,5\n2,犬,3\n", "row 3 has 2 of 3 cells and seems to go on from row 2"),
        ('id\ttext\n1\t"最高の\n2\t猫\n3\t画面は27"\n4\t犬\n', "quotes join rows 2 to 4 into one.*--no-quotes"),
        ('text\tlabel\n犬\t良\n"最高の\t良\n\n画面は27"\t悪\n', "quotes join rows 3 to 5 into one"),
        ('id\ttext\tmemo\n1\t"最高の\t\n2\t猫\t27"\n', "quotes join rows 2 to 3 into one"),
        ('id\ttext\tmemo\n1\t"最高の\t27"\n', "quotes join the cells of row 2 into one"),
        ('id,text\n1,"最高の\n2,猫\n3,画面は27"\n', "quotes join rows 2 to 4 into one"),
        ('id\ttext\tmemo\n1\t"最高の\n2\t猫\n3\t画面は27"\n4\t犬\tx\n', "quotes join rows 2 to 4 into one"),
        ('id,text\n1,"最高の\n2,価格は1,980円\n3,画面は27"\n', "quotes join rows 2 to 4 into one"),
        ("id,text,星\nR001,猫が\n走った,5\nR002,犬,3\n", "row 3 has 2 of 3 cells and seems to go on from row 2"),
        ("id,text,memo,\n1,価格は1,980円でした,\n2,猫,\n3,犬,\n", "row 2 has 4 cells where 3"),
    ],
    ids=range(17),
)
def test_a_separator_quote_or_line_break_that_cuts_rows_wrongly_names_them(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / ("in.tsv" if "\t" in content else "in.csv"), content, ids=None)


def test_a_footer_and_uneven_separators_pass_once_the_user_vouches_for_the_quoting(tmp_path):
    assert read(tmp_path / "in.csv", "id,text\n1,猫,,\n2,犬\n以上\n", quotes=True) == [
        ["1", "猫"],
        ["2", "犬"],
        ["以上", ""],
    ]


def test_a_spreadsheets_error_is_not_taken_for_a_text(tmp_path):
    with pytest.raises(InputError, match="row 3 has the error #N/A in the column text"):
        read(workbook(tmp_path / "in.xlsx", [["id", "text"], [1, "猫"], [2, "#N/A"]]))


def test_quotes_that_seem_to_swallow_rows_are_settled_either_way_by_a_flag(tmp_path):
    content = 'id\ttext\n1\t"最高の\n2\t27"\n'
    assert read(tmp_path / "in.tsv", content, quotes=False) == [["1", '"最高の'], ["2", '27"']]
    assert read(tmp_path / "in.tsv", content, quotes=True) == [["1", "最高の\n2\t27"]]


@pytest.mark.parametrize("text", ["合計\n価格は1,980円", "Hello\nyes, please", '猫\n2,"犬"'])
def test_a_quoted_text_with_a_comma_on_its_second_line_is_one_text(tmp_path, text):
    assert read(tmp_path / "in.csv", 'id,text\n1,"{}"\n'.format(text.replace('"', '""'))) == [["1", text]]


def with_saved_value(path, attributes, value):
    """Give the formula that openpyxl wrote in B3 a value, as other programs write it."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    before, _, after = parts["xl/worksheets/sheet1.xml"].partition('<c r="B3">')
    cell = f'<c r="B3" {attributes}><f>B2</f><v>{value}</v>'
    parts["xl/worksheets/sheet1.xml"] = before + cell + after[after.index("</c>") :]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return path


def test_a_formula_gives_its_saved_value_or_a_message_that_it_has_none(tmp_path):
    def book():
        return workbook(tmp_path / "in.xlsx", [["id", "text", "length"], [1, "猫", "=LEN(B2)"], [2, "=B2"]])

    assert read(with_saved_value(book(), 't="str"', "猫")) == [["1", "猫"], ["2", "猫"]]
    assert read(with_saved_value(book(), 't="str"', "")) == [["1", "猫"], ["2", ""]]
    message = "row 3 has a formula in the column text, and no value was saved with it"
    with pytest.raises(InputError, match=message):
        read(book())
    with pytest.raises(InputError, match=message):
        read(with_saved_value(book(), "", "0"))  # XlsxWriter's stand-in for a value
    with pytest.raises(InputError, match=message):
        read(workbook(tmp_path / "in.xlsx", [["text"], ["猫"], ["=A2"]]), ids=None)


def test_gzip_is_unpacked_and_the_name_under_it_tells_the_format(tmp_path):
    packed = gzip.compress(CSV.encode("cp932"))
    assert read(tmp_path / "in.CSV.GZ", packed) == ROWS
    assert read(tmp_path / "in.gz", gzip.compress("猫,犬\n".encode()), ids=None) == [["猫,犬"]]
    book = workbook(tmp_path / "in.xlsx", [["id", "text"], *ROWS])
    assert read(tmp_path / "in.xlsx.gz", gzip.compress(book.read_bytes())) == ROWS
    for damaged in (packed[:-12], CSV.encode(), packed[:20] + bytes(20) + packed[40:]):
        with pytest.raises(InputError, match="cut short, damaged or not gzip"):
            read(tmp_path / "in.csv.gz", damaged)


@given(
    st.lists(st.text('猫 ",]}[\\\n1', min_size=1).map("。{}。".format), max_size=6),
    st.sampled_from([None, 2]),
    st.integers(1, 40),
    st.booleans(),
)
def test_a_json_array_gives_its_items_wherever_its_parts_end(tmp_path_factory, texts, indent, part, is_bare):
    path = tmp_path_factory.getbasetemp() / "array.json"
    items = texts if is_bare else [{"id": at, "text": text, "tags": [{"a": "]"}]} for at, text in enumerate(texts)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("umekomi.files.readers._PART_CHARACTERS", part)
        content = "\ufeff\n " + json.dumps(items, indent=indent, ensure_ascii=False) + "\n"
        assert read(path, content, ids=None) == [[text] for text in texts]


def test_json_numbers_stay_as_written_and_a_json_file_may_hold_lines(tmp_path):
    assert read(tmp_path / "in.json", '[{"id": 1.50, "text": "猫"}, null]') == [["1.50", "猫"]]
    assert read(tmp_path / "in.json", '{"id": 1e3, "text": "猫"}\n' * 2) == [["1e3", "猫"]] * 2


def test_a_file_that_is_saved_while_it_is_read_is_an_error(tmp_path):
    path = tmp_path / "in.txt"
    path.write_text("猫\n" * 20_000, "utf-8")
    rows = iter(Table(InputFile.local(path), [text_column("--column", None)], Layout()))
    next(rows)
    path.write_text("犬\n" * 100, "utf-8")
    with pytest.raises(InputError, match="changed while it was being read"):
        list(rows)


NAMES = ["id", "text", "レビュー", "本文", "コメント", "種別", "memo"]
TEXTS = [
    *NAMES,
    "吾輩は猫である。",
    "価格は1,980円でした",
    '画面は27"',
    '"最高"の犬',
    "一行目\n二行目",
    "甲;乙",
    "甲\t乙",
    "007",
]


@st.composite
def saved_tables(draw):
    """A file's name and bytes; a column's name and its cells; whether the header can be told without the names."""
    names = draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=4, unique=True))
    rows = draw(st.lists(st.tuples(*[st.sampled_from(TEXTS)] * len(names)).map(list), min_size=3, max_size=40))
    rows.append(["駅のホームに電車が停まっている。"] * len(names))  # Two or three words don't show their encoding.
    if is_numbered := draw(st.booleans()):
        names, rows = ["No", *names], [[str(at), *row] for at, row in enumerate(rows)]
    for row in rows[: draw(st.integers(0, 2)) * (len(names) > 1)]:
        row[-1] = ""
    at = draw(st.integers(0, len(names) - 1))
    # Over a single column, a title that equals the column's name could not be told from it by anyone.
    words = [name for name in NAMES if len(names) > 1 or name not in names]
    notes = [[word] for word in words] + [["2024年の調査"], ["作成日", "2024/4/1"], ["作成者", "田中"]] * (
        len(names) > 1
    )
    above = draw(st.lists(st.sampled_from(notes), max_size=2))
    lines = [*above, names, *rows]
    for place in draw(st.lists(st.integers(0, len(lines)), max_size=3)):
        lines.insert(place, [])
    if width := draw(st.sampled_from([0, len(names), len(names) + 1])):
        lines = [line + [""] * (width - len(line)) for line in lines]
    text, name = io.StringIO(), draw(st.sampled_from(["in.csv", "in.tsv", "in.txt", "in.csv.gz"]))
    delimiter = draw(st.sampled_from(",;\t")) if len(names) > 1 else "," if "csv" in name else "\t"
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(lines)
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "cp932", "euc_jp", "iso2022_jp", "utf-16"]))
    content = text.getvalue().replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"]))).encode(encoding)
    if len(names) == 1:  # A title looks like a header there, and so does a header over an empty row.
        is_clear = not above and any(lines[lines.index(next(filter(any, lines))) + 1])
    else:  # A note of two words looks like a header, unless the table is wider and has numbers or no gaps.
        is_clear = ["作成者", "田中"] not in above or (len(names) > 2 and is_numbered)
    stored = gzip.compress(content) if name.endswith(".gz") else content
    return name, stored, names[at], [row[at] for row in rows], is_clear


@settings(max_examples=500)
@given(saved_tables())
def test_a_table_saved_in_any_way_gives_its_rows_or_asks_for_its_header(tmp_path_factory, table):
    name, content, column, cells, is_clear = table
    try:
        found = read(tmp_path_factory.getbasetemp() / name, content, column, ids=None)
    except InputError as error:
        assert not is_clear, error
        assert "--header-row" in str(error)
    else:
        assert found == [[cell] for cell in cells]
