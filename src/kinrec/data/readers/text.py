"""Reading text files. Delimited cells are never typed, so `007` and `NA` stay as written."""

import csv
import io
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, zip_longest

import charset_normalizer
import polars as pl

from kinrec.data.readers.columns import ColumnSpec
from kinrec.data.readers.raw_table import HEADER_SEARCH_ROWS, RawTable, extract_table, find_header
from kinrec.utils.errors import KinrecError
from kinrec.utils.limits import MAX_COLUMNS, check_limit, check_memory

#: In order of precedence, where a file is consistent with several.
SEPARATORS = ("\t", ";", ",", "::", "|", " ")
#: A control character that no text contains. As a separator, it makes each line one cell.
UNIT_SEPARATOR = "\x1f"
PUNCTUATION, QUOTED_CELL = re.compile(r"[\t;,|]|::"), re.compile(r'"[^"]*"')
#: Leading comment lines, as NumPy, SNAP and KONECT write them. The last may be the header.
COMMENTS = re.compile(r"(?:[#%] .*\n)*")
SAMPLE_LINE_COUNT, MAX_SAMPLE_LINE_LENGTH, BATCH_ROW_COUNT, CELL_BYTES = 200, 100_000, 50_000, 32


def decode_text(content: bytes, location: str, encoding: str | None) -> tuple[str, str]:
    """Return the text, with \\n at the end of every line, and the name of its encoding."""
    if encoding is None:
        # A one-byte chunk disables the ranking by resemblance to prose, which garbles valid UTF-8 ids.
        match = charset_normalizer.from_bytes(content, 1, 1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
        encoding = match.encoding.replace("_", "-") if match else "utf-8"
        if encoding == "cp1252" and re.search(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}", content):
            utf8 = content.decode(errors="ignore")
            valid_byte_count = len(utf8.encode()) - len(utf8.encode("ascii", "ignore"))
            match = match if 10 * valid_byte_count < len(content) - len(utf8.encode()) else None
        if match is None or (4 * content[:200].count(0) > len(content[:200]) and encoding != "utf-16"):
            raise KinrecError(
                f"{location} is not consistently UTF-8, UTF-16 or Windows-1252. Set --encoding (in Python, encoding=). "
                "--encoding utf-8 accepts invalid bytes outside the id columns."
            )
    text = content.decode(encoding, "replace").removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if not text or text.isspace():
        raise KinrecError(f"{location} is empty.")
    return text if text.endswith("\n") else text + "\n", encoding


def read_json(text: str, location: str) -> RawTable:
    """Read one object per line, or one array of objects."""
    read = pl.read_json if text.lstrip().startswith("[") else pl.read_ndjson
    try:
        return RawTable.from_frame(read(io.BytesIO(text.encode()), infer_schema_length=None), location)
    except pl.exceptions.PolarsError as error:  # Its message does not name the line.
        for number, line in enumerate(text.split("\n") if read is pl.read_ndjson else (), start=1):
            with suppress(ValueError, RecursionError):  # `int` rejects NaN, which JSON does not have.
                if not line.strip() or isinstance(json.loads(line, parse_constant=int), dict):
                    continue
            raise KinrecError(f"{location}, line {number}: {line[:60]!r} is not one valid JSON object.") from error
        raise


def read_delimited(text: str, location: str, spec: ColumnSpec) -> RawTable:
    comments = [line[2:] for line in next(COMMENTS.finditer(text))[0].split("\n")[:-1]]
    text = text.split("\n", len(comments))[-1]
    lines = [line[0][:MAX_SAMPLE_LINE_LENGTH] for line in islice(re.finditer(r"(?m)^.*\S.*", text), SAMPLE_LINE_COUNT)]
    if _is_adjacency_list(lines, spec):
        ids = pl.Series(text.split("\n")).str.extract_all(r"[^\s,]+")
        pairs = pl.DataFrame({"owner": ids.list.first(), "neighbors": ids.list.slice(1)}).explode("neighbors")
        return RawTable(location, spec.schema.required, pairs.drop_nulls().to_series)
    header = _find_header_line(comments + lines, spec)
    top = comments if header else [""] * len(comments)
    separator = _sniff_separator(header, lines, spec)
    if len(lines) == 1 and spec.count_known(_split_line(lines[0], separator)) > 1:
        raise KinrecError(f"{location} has several ids in one line. Put each in a line of its own, or add a header.")
    text, lines = "\n".join([*top, text]), top + lines
    if separator == " " and not header and "title" in spec.schema.required:  # The rest of each line is the title.
        text, lines, separator = re.sub(r"(?m)^ *(\S+) ", rf"\1{UNIT_SEPARATOR}", text), [], UNIT_SEPARATOR
    width = max([len(spec.schema.required), *(len(_split_line(line, separator)) for line in lines)])
    table = extract_table(_parse_grid(text, separator, width, location), location, spec, separator)
    if separator == " " and not table.has_header and table.row_numbers is not None:  # An id may have been split.
        counts = pl.DataFrame(map(table.read_column, range(len(table.names)))).select(pl.all().is_not_null())
        if len(uneven := ((cell_counts := counts.sum_horizontal()) != cell_counts.first()).arg_true()):
            raise KinrecError(
                f"{location}, row {table.row_numbers[uneven[0]]}: {cell_counts[uneven[0]]} cells between spaces, "
                f"but the first row has {cell_counts[0]}. Quote each id that contains a space, or set --separator."
            )
    notes = {**table.notes, "comments skipped": 0 if table.has_header else len(comments)}
    return replace(table, notes=notes, separator=separator.replace(UNIT_SEPARATOR, ""))


def _is_adjacency_list(lines: Sequence[str], spec: ColumnSpec) -> bool:
    """Return whether each line is a distinct integer id and then its neighbors, as in LightGCN's files."""
    if spec.has_numbered_ids or spec.schema.required[-1] not in ("item", "target") or len(spec.schema.required) == 1:
        return False
    rows = [re.findall(r"\d+", line) for line in lines if re.fullmatch(r"\d+([ \t,]\d+)*\s*", line)]
    widths = set(map(len, rows))
    indicators = [len(widths) > 1, max(widths, default=0) > 4, any(" " in line.strip() for line in lines)]
    return len({row[0] for row in rows}) == len(lines) and sum(indicators) >= 2


def _split_line(line: str, separator: str) -> list[str]:
    if len(separator) > 1:
        line, separator = line.replace(separator, UNIT_SEPARATOR), UNIT_SEPARATOR
    return [cell.strip() for cell in next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))]


def _find_header_line(lines: Sequence[str], spec: ColumnSpec) -> str | None:
    """Return the line that names the required columns, without the spaces inside its names."""
    lines = lines[:HEADER_SEARCH_ROWS] or [""]
    by_spaces = [[""] if PUNCTUATION.search(line) else _split_line(line, " ") or [""] for line in lines]
    for rows, space in (list(map(PUNCTUATION.split, lines)), ""), (by_spaces, " "):
        index, name_count = find_header(rows, spec)
        if name_count >= len(spec.schema.required):
            return lines[index].replace(" ", space)
    return None


def _sniff_separator(header: str | None, lines: Sequence[str], spec: ColumnSpec) -> str:
    sample = [QUOTED_CELL.sub("x", line).strip(" ") for line in ([header] if header else lines)]
    # One option serves all tables of a command, so it applies to those that contain it.
    if (explicit := spec.options.separator) and any(explicit in line for line in sample):
        return explicit
    if 2 * len(punctuated := list(filter(PUNCTUATION.search, sample))) >= len(sample) > 0:
        sample = sample[sample.index(punctuated[0]) :]  # The lines above are titles.
    sniffer, separator = csv.Sniffer(), UNIT_SEPARATOR if len(spec.schema.required) == 1 else " "
    sniffer.preferred = [candidate[0] for candidate in SEPARATORS]
    with suppress(csv.Error):  # Rows may differ in length, so the sniffer sees only which separators each contains.
        present = "\n".join("x" + "".join(mark[0] for mark in SEPARATORS if mark in line) for line in sample)
        separator = sniffer.sniff(present, "".join(sniffer.preferred)).delimiter.replace(":", "::")
    if spec.schema.is_list:  # An id may contain a separator, as "Ocean Atlas 2" and "auth0|17" do.
        line_count = spec.count_known([line.strip() for line in lines])
        cell_count = spec.count_known([(_split_line(line, separator) or [""])[0] for line in lines])
        if line_count >= max(cell_count, 1) or (separator == " " and not header and 2 * cell_count <= len(lines)):
            return UNIT_SEPARATOR
    return separator


def _parse_grid(text: str, separator: str, width: int, location: str) -> pl.DataFrame:
    """Polars is ten times as fast as `csv`, but needs rows of a known width and RFC 4180 quoting."""
    if len(separator.encode()) > 1:  # Polars takes one byte.
        cells = _parse_grid(text.replace(separator, UNIT_SEPARATOR), UNIT_SEPARATOR, width, location)
        return cells.select(pl.all().str.replace_all(UNIT_SEPARATOR, separator, literal=True))
    _check_size(line_count := text.count("\n"), width, location)
    code = f"\\x{{{ord(separator):x}}}"
    grid: pl.DataFrame | None = None
    cell = f'(?:(?:"[^"]*")+|[^"\\n{code}]{"+" if separator == " " else "*"})'
    standard = rf"\A(?:(?:{cell}(?:{code}{cell})*{code}?)?\n)*\z"
    if ('"' not in text and separator != " ") or pl.Series([text]).str.contains(standard).item():
        schema = dict.fromkeys(map(str, range(width)), pl.String)
        with suppress(pl.exceptions.PolarsError):  # It sizes the table by the first line, which may be a short title.
            grid = pl.read_csv(f"{separator.join(schema)}\n{text}".encode(), separator=separator, schema=schema)
    elif '\\"' in text:  # MySQL escapes quotes and backslashes with a backslash.
        text = re.sub(r'\\(["\\])', lambda escape: escape[1].replace('"', '""'), text)
    grid, error_row = _parse_leniently(text, separator, '"', location) if grid is None else (grid, None)
    if error_row is None and len(grid) < line_count:  # Two stray quotes can enclose whole rows in one cell.
        text_cells = pl.all().str.replace_all(f"{code} ", "").str.replace_all(r"\n+", "\n")
        row_count, separator_count = text_cells.str.count_matches("\n"), text_cells.str.count_matches(code)
        has_rows = (row_count > 0) & (separator_count >= 0.75 * row_count * (width - 1))
        error_row = grid.select(pl.any_horizontal(has_rows).arg_true().first() + 1).item()
    if error_row and separator in ("\t", UNIT_SEPARATOR):  # These often have no quoting, as in `"Weird Al" Yankovic`.
        grid, error_row = _parse_leniently(text, separator, None, location)
    if error_row:
        raise KinrecError(
            f"{location}, row {error_row}: a quote is not closed in its row, or has text after it. "
            "Put such a cell in quotes, and double the quotes inside."
        )
    return grid


def _parse_leniently(text: str, separator: str, quote: str | None, location: str) -> tuple[pl.DataFrame, int | None]:
    """Accept spaces around quotes, and `12" vinyl` unquoted. Return the grid and the number of any malformed row."""
    if quote and '" ' in text:
        mark = re.escape(separator)
        text = re.sub(rf'(?m)((?:^|{mark}) *"(?:[^"]++|"")*+")(?: +(?=[\n{mark}]))?', r"\1", text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
    batches, line_count = [pl.DataFrame()], text.count("\n")
    while True:
        rows: list[list[str]] = []
        try:
            rows.extend(row or [""] for row in islice(reader, BATCH_ROW_COUNT))
        except csv.Error:
            return batches[0], sum(map(len, batches)) + len(rows) + 1
        if not rows:
            return pl.concat(batches, how="diagonal"), None
        _check_size(line_count, max(map(len, rows)), location)
        batches.append(pl.DataFrame({str(index): cells for index, cells in enumerate(zip_longest(*rows))}))


def _check_size(row_count: int, width: int, location: str) -> None:
    check_limit(width, MAX_COLUMNS, location, "cells in a row")
    check_memory(row_count * width * CELL_BYTES, f"Reading {location}", "Remove unused columns, or use Parquet.")
