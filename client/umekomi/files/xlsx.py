"""A sheet of an xlsx file as rows."""

from __future__ import annotations

import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from umekomi.files.inputs import InputFile
from umekomi.files.rows import NotText, Rows, as_cell, import_extra, reading_as
from umekomi_shared.errors import InputError

_UNCALCULATED = NotText("a formula", "and no value was saved with it; open the file in a spreadsheet, and save it")


def xlsx_rows(file: InputFile, sheet: str | None) -> Rows:
    with file.open() as stream, reading_as("xlsx"):
        filled = {
            worksheet.title: worksheet
            for worksheet in _sheets(stream, False)
            if any(any(row) for row in worksheet.values)
        }
        if (sheet is None and len(filled) > 1) or (sheet is not None and sheet not in filled):
            raise InputError(f"choose a sheet with --sheet: {', '.join(filled)}")
        if not filled:
            return
        worksheet = filled[sheet or next(iter(filled))]
        # openpyxl gives either formulas or their values. The second reading goes only as far as the last formula.
        calculated = enumerate(_formula_results(file, worksheet.title), 1)
        for number, row in enumerate(worksheet.rows, 1):
            cells = list(map(_as_displayed, row))
            if formulas := [at for at, cell in enumerate(row) if cell.data_type == "f"]:
                results = next(results for reached, results in calculated if reached == number)
                for at in formulas:
                    cells[at] = results[at]
            yield number, cells


def _sheets(stream: Any, values_only: bool) -> list[Any]:
    openpyxl = import_extra("openpyxl", "xlsx")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about styles and extensions that it doesn't read
        book = openpyxl.load_workbook(stream, read_only=True, data_only=values_only)
    for worksheet in book.worksheets:
        worksheet.reset_dimensions()  # Some writers state too few rows.
    return book.worksheets


def _formula_results(file: InputFile, title: str) -> Iterator[list[Any]]:
    """Each row's cells, every one read as if it were a formula's result."""
    with file.open() as stream:
        archive = zipfile.ZipFile(stream)
        # A program that can't calculate asks the spreadsheet to do so on opening the file.
        is_stale = "xl/workbook.xml" in archive.namelist() and b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        (worksheet,) = (worksheet for worksheet in _sheets(stream, True) if worksheet.title == title)
        for row in worksheet.rows:
            yield [_result(cell, is_stale) for cell in row]


def _result(cell: Any, is_stale: bool) -> Any:
    """In place of a formula's value, openpyxl writes nothing and XlsxWriter 0. A real empty result is of type str."""
    is_missing = (cell.value is None and cell.data_type != "str") or (cell.value == 0 and is_stale)
    return _UNCALCULATED if is_missing else _as_displayed(cell)


def _as_displayed(cell: Any) -> Any:
    value = cell.value
    if cell.data_type == "e":
        return NotText(f"the error {value}", "not text; correct or clear that cell")
    if isinstance(value, str):
        return re.sub("(_x000D_|\r)\n?", "\n", value)
    if isinstance(value, int) and re.fullmatch("0+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return as_cell(value)
