"""Reading Parquet and Arrow files, workbooks, MATLAB files and Matrix Market files."""

import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial, reduce
from io import BytesIO
from typing import Any, TypeAlias
from zipfile import BadZipFile, ZipFile, is_zipfile

import numpy as np
import polars as pl
from scipy.sparse import coo_array, issparse

from kinrec.data.encoded_text import encode_text
from kinrec.data.readers.columns import ColumnSpec
from kinrec.data.readers.objects import read_sparse_matrix
from kinrec.data.readers.raw_table import RawTable, extract_table
from kinrec.utils.errors import KinrecError
from kinrec.utils.limits import MAX_ROWS, check_limit, check_memory, get_available_memory

#: The tables in one file, by name. Each is read when it is called with its location.
TableReaders: TypeAlias = Mapping[str, Callable[[str], RawTable]]

#: Lower bounds on the memory that a row and a workbook cell take while they are loaded.
ROW_BYTES, CELL_BYTES = 64, 32
#: The text of a longer file is read and encoded in batches of this many rows.
BATCH_ROWS = 2**22
#: The columns of the published Ciao and Epinions matrices, which have no header.
CIAO_COLUMNS = ("user", "item", "category", "rating", "helpfulness", "timestamp")
DIMENSION = re.compile(rb'<dimension ref="\w+:([A-Z]{1,3})(\d{1,9})"')
FILLED_CELL = re.compile(rb'<c r="([A-Z]{1,3})(\d{1,9})"[^<>/]*>')


def read_columnar(
    frame: pl.LazyFrame, location: str, partitions: Mapping[str, str | None], spec: ColumnSpec
) -> RawTable:
    """`partitions` are the columns encoded in the file's directory names, as in domain=books/."""

    def read_column(index: int) -> pl.Series:
        column = frame.select(pl.nth(index))
        if spec.encodes_text and row_count > BATCH_ROWS and column.collect_schema().dtypes() == [pl.String]:
            batches = (column.slice(start, BATCH_ROWS).collect() for start in range(0, row_count, BATCH_ROWS))
            return pl.concat(encode_text(batch.to_series()) for batch in batches)
        return column.collect().to_series()

    names = frame.collect_schema().names()
    missing = [key for key in partitions if key not in names]
    frame = frame.with_columns(pl.lit(partitions[key], pl.String).alias(key) for key in missing)
    check_limit(row_count := frame.select(pl.len()).collect().item(), MAX_ROWS, location, "rows")
    check_memory(row_count * ROW_BYTES, f"Reading the {row_count:,} rows of {location}", "Use a sample of the users.")
    return RawTable(location, names + missing, read_column)


def read_workbook(content: bytes, location: str, spec: ColumnSpec) -> TableReaders:
    import fastexcel

    def read_sheet(name: str, sheet_location: str) -> RawTable:
        grid, cell = sheets[name].to_polars(), pl.all()
        # As text, 1.125 could be 1,125, and a number of over 15 digits would pass for an exact id.
        is_misleading = cell.str.contains(r"^-?[1-9]\d?\d?\.\d{3}$|^\d{16,}$")
        if any(grid.select(is_misleading.any()).row(0)):
            is_number = load_sheet(name, dtypes="boolean").to_polars().select(cell.is_not_null())
            scientific = cell.str.replace(r"^\d", "$0.") + "E+" + (cell.str.len_bytes() - 1).cast(pl.String)
            explicit = pl.when(cell.str.contains(r"\.")).then(cell + "0").otherwise(scientific)
            rewritten = grid.select(pl.when(is_misleading).then(explicit).otherwise(cell).name.keep())
            grid = pl.DataFrame(map(pl.Series.zip_with, rewritten, is_number, grid))
        return extract_table(grid, sheet_location, spec)

    try:
        _check_sheet_sizes(content, location)
        book = fastexcel.read_excel(content)
        load_sheet = partial(book.load_sheet, header_row=None, skip_rows=0)
        sheets = {name: load_sheet(name, dtypes="string") for name in book.sheet_names}
    except (fastexcel.FastExcelError, BadZipFile, zlib.error) as error:
        raise KinrecError(f"{location} is not a workbook, or it is damaged or has a password.") from error
    return {name: partial(read_sheet, name) for name, sheet in sheets.items() if sheet.width}


def _check_sheet_sizes(content: bytes, location: str) -> None:
    """fastexcel allocates the bounding rectangle of a sheet's cells, and aborts the process if that does not fit."""
    if not is_zipfile(BytesIO(content)):
        return
    with ZipFile(BytesIO(content)) as book:
        check_memory(sum(member.file_size for member in book.infolist()), f"Reading {location}", "Save it as CSV.")
        for name in (name for name in book.namelist() if name.startswith("xl/worksheets/")):
            with book.open(name) as sheet:  # The declared dimension also spans cells that are only formatted.
                if _estimate_bytes(DIMENSION.findall(head := sheet.read(4096))) > get_available_memory():
                    size = _estimate_bytes(FILLED_CELL.findall(head + sheet.read()))
                    check_memory(size, f"Reading {location}", "A sheet has a cell far from its table. Clear it.")


def _estimate_bytes(cells: list[tuple[bytes, bytes]]) -> int:
    """Return the memory of the rectangle from A1 that contains `cells`, given as column letters and row numbers."""
    columns = (reduce(lambda number, letter: 26 * number + letter - ord("@"), letters, 0) for letters, _ in cells)
    return CELL_BYTES * max(columns, default=0) * max((int(row) for _, row in cells), default=0)


def read_matlab(content: bytes, location: str, spec: ColumnSpec) -> TableReaders:
    from scipy.io import loadmat

    def read_variable(name: str, matrix: Any, variable_location: str) -> RawTable:
        if issparse(matrix):
            return read_sparse_matrix(matrix, variable_location, spec)
        width = matrix.shape[1]
        table = RawTable(variable_location, CIAO_COLUMNS[:width], lambda index: pl.Series(matrix[:, index].copy()))
        if name == "trustnetwork" and width == 2 and not spec.has_numbered_ids:
            return replace(table, names=("truster", "trustee"))
        is_ciao = name.startswith("rating") and 4 <= width <= len(CIAO_COLUMNS) and (matrix[:, 3] <= 5).all()
        return table if is_ciao and not spec.explicit_indices else replace(table, names=[""] * width).drop_header()

    try:
        variables = loadmat(BytesIO(content))  # type: ignore[call-overload,arg-type,unused-ignore]
    except Exception as error:  # A damaged file raises errors of many types.
        raise KinrecError(f"{location} is damaged, or is not a MATLAB file of version 7 or earlier.") from error
    return {
        name: partial(read_variable, name, matrix)
        for name, matrix in variables.items()
        if issparse(matrix) or (isinstance(matrix, np.ndarray) and matrix.ndim == 2 and matrix.dtype.kind in "iuf")
    }


def read_matrix_market(text: str, location: str, spec: ColumnSpec) -> RawTable:
    """Ids are the file's row and column numbers, which start at 1. Values are weights, as in any sparse matrix."""
    from scipy.io import mmread

    try:
        matrix = coo_array(mmread(BytesIO(text.encode())))
    except (ValueError, OverflowError, MemoryError) as error:
        raise KinrecError(f"{location} is not a valid Matrix Market file: {error}") from error
    table = read_sparse_matrix(matrix, location, spec, first_id=1)
    return table.drop_header() if spec.explicit_indices else table
