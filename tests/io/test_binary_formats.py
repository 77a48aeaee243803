"""Workbooks, Parquet and Arrow."""

import io
import os
from datetime import datetime

import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xlwt
from odf import opendocument, table
from pyarrow import parquet

import sapwood as sw

VALUES = {
    "city": ["Zürich", "Genève", None],
    "price": [1234.5, 1.234, None],
    "count": [3, None, 12000],
    "sold": [True, False, True],
    "day": [datetime(2026, 3, 14), datetime(2026, 1, 2, 9, 30), None],
}
SALES = [["Sales"], [], list(VALUES), *zip(*VALUES.values(), strict=True), ["Total", 1235.734]]


def read_columns(path, **options):
    result = sw.read(path, **options)
    return {name: result.raw(name).to_pylist() for name in result.source.names}


def save_workbook(path, sheets):
    """Each sheet's rows start in its second column."""
    if path.suffix != ".xls":
        with pd.ExcelWriter(str(path)) as book:
            for name, rows in sheets.items():
                frame = pd.DataFrame(map(dict, map(enumerate, rows)), dtype=object)
                frame.to_excel(book, sheet_name=name, header=False, index=False, startcol=1)
        return
    book, date_style = xlwt.Workbook(), xlwt.easyxf(num_format_str="D/M/YY")
    for name, rows in sheets.items():
        sheet = book.add_sheet(name)
        for number, row in enumerate(rows):
            for column, cell in enumerate(row, 1):
                sheet.write(number, column, cell, *[date_style] * isinstance(cell, datetime))
    book.save(path)


@pytest.mark.parametrize("suffix", ["xlsx", "xls", "ods"])
def test_workbooks(tmp_path, suffix):
    path, sheets = tmp_path / f"sales.{suffix}", {"Cover": [["About these figures"]], "Sales": SALES}
    save_workbook(path, sheets)
    assert read_columns(path) == VALUES
    save_workbook(path, sheets | {"Copy": SALES})
    with pytest.raises(sw.SapwoodError, match=r"'Sales', 'Copy'.*`sheet"):
        sw.read(path)
    assert read_columns(path, sheet="sales") == read_columns(path, sheet=3) == VALUES
    for fraction in (0.1, 0.5, 0.9):
        with pytest.raises(sw.SapwoodError, match="truncated"):
            sw.read(io.BytesIO(path.read_bytes()[: int(fraction * path.stat().st_size)]))


def test_cells_in_far_corners_are_rejected(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1000000"] = 1
    book.save(tmp_path / "far.xlsx")

    book = xlwt.Workbook()
    for sheet in map(book.add_sheet, "abcdef"):
        sheet.write(0, 0, 1)
        sheet.write(65_535, 255, 1)
    book.save(tmp_path / "far.xls")

    book = opendocument.OpenDocumentSpreadsheet()
    for name in "ab":
        book.spreadsheet.addElement(sheet := table.Table(name=name))
        sheet.addElement(row := table.TableRow(numberrowsrepeated=100_000))
        row.addElement(table.TableCell(valuetype="float", value=1, numbercolumnsrepeated=600))
    book.save(tmp_path / "far.ods")

    for suffix, n_cells in (("xlsx", 16_384 * 10**6), ("xls", 6 * 65_536 * 256), ("ods", 120 * 10**6)):
        with pytest.raises(sw.SapwoodError, match=f"spans {n_cells:,} cells; the limit"):
            sw.read(tmp_path / f"far.{suffix}")


def save_arrow(rows, path, start=pa.ipc.new_file, compression=None):
    with start(path, rows.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(rows)


def test_parquet_and_arrow(tmp_path):
    rows = pa.table(VALUES)
    encoded = rows.set_column(0, "city", rows["city"].dictionary_encode())
    parquet.write_table(rows, tmp_path / "parquet", row_group_size=2)
    parquet.write_table(encoded, tmp_path / "categories")
    parquet.write_table(rows, tmp_path / "deltas", use_dictionary=False, column_encoding={"city": "DELTA_BYTE_ARRAY"})
    save_arrow(rows, tmp_path / "file")
    save_arrow(encoded, tmp_path / "packed file", compression="zstd")
    save_arrow(rows, tmp_path / "packed stream", pa.ipc.new_stream, "lz4")
    pl.DataFrame(VALUES).write_ipc(tmp_path / "polars file", compression="zstd")
    pl.DataFrame(VALUES).write_parquet(tmp_path / "polars parquet")
    for path in tmp_path.iterdir():
        assert read_columns(path) == VALUES
        with pytest.raises(sw.SapwoodError, match="truncated"):
            sw.read(io.BytesIO(path.read_bytes()[:-50]))


def test_excessive_expansion_is_rejected(tmp_path):
    zeros, long_text = pa.table({"x": pa.repeat(0, 4 << 20)}), pa.array(["a" * (20 << 20)])
    save_arrow(zeros, tmp_path / "file", compression="zstd")
    save_arrow(zeros, tmp_path / "stream", pa.ipc.new_stream, "zstd")
    save_arrow(pa.table({"x": long_text.dictionary_encode()}), tmp_path / "dictionary", compression="zstd")
    save_arrow(pa.table({"x": pa.Array.from_buffers(pa.null(), 1 << 30, [None])}), tmp_path / "nulls")
    parquet.write_table(zeros, tmp_path / "pages", use_dictionary=False, compression="zstd")
    repeats = pa.DictionaryArray.from_arrays(pa.repeat(0, 100_000), ["a" * 100_000])
    parquet.write_table(pa.table({"x": repeats}), tmp_path / "repeats", store_schema=False)
    for path in tmp_path.iterdir():
        with pytest.raises(sw.SapwoodError, match="times its size, which is the limit"):
            sw.read(path)


def test_parquet_file_whose_name_is_not_utf8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.parquet")
    with path.open("wb") as file:
        parquet.write_table(pa.table({"a": [1, 2, 3]}), file)
    assert sw.read(path).raw("a").to_pylist() == [1, 2, 3]
