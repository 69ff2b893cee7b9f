"""Tables of formatted cells, rendered as Markdown or LaTeX. Markup characters in cells are escaped."""

import re
from dataclasses import dataclass, replace
from typing import Self

LATEX_SYMBOL_COMMANDS = {
    "\\": "textbackslash",
    "~": "textasciitilde",
    "^": "textasciicircum",
    "<": "textless",
    ">": "textgreater",
    "|": "textbar",
}
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{command}{{}}" for character, command in LATEX_SYMBOL_COMMANDS.items()}
    | {character: f"\\{character}" for character in "&%$#_{}"}
    # LaTeX would parse these as arguments of the line break that ends the previous row.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {chr(code_point): " " for code_point in (*range(32), 127)}
)


@dataclass(frozen=True)
class TextTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    #: The (row index, column index) of the cells that are bold in HTML and LaTeX.
    bold_cells: frozenset[tuple[int, int]] = frozenset()

    def drop_empty_columns(self) -> Self:
        column_indices = [index for index in range(len(self.header)) if any(row[index] for row in self.rows)]
        header, *rows = ([row[index] for index in column_indices] for row in (self.header, *self.rows))
        bold_cells = frozenset((row, column_indices.index(column)) for row, column in self.bold_cells)
        return replace(self, header=header, rows=rows, bold_cells=bold_cells)

    def to_markdown(self) -> str:
        delimiter_row = ["---"] * len(self.header)
        lines = (f"| {' | '.join(map(_escape_markdown, row))} |" for row in (self.header, delimiter_row, *self.rows))
        return "\n".join([_escape_markdown(self.title), "", *lines])

    def to_latex(self, caption: str) -> str:
        """Return a `table` environment for the booktabs package, with `caption` appended to the title."""
        cells = [[cell.translate(LATEX_ESCAPES) for cell in row] for row in (self.header, *self.rows)]
        for row, column in self.bold_cells:
            cells[row + 1][column] = rf"\textbf{{{cells[row + 1][column]}}}"
        header, *rows = (" & ".join(row) + r" \\" for row in cells)
        lines = [
            r"\begin{table}[htbp]",
            r"\centering",
            rf"\caption{{{f'{self.title}. {caption}'.translate(LATEX_ESCAPES)}}}",
            rf"\begin{{tabular}}{{l{'r' * (len(self.header) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\|<\[]", r"\\\g<0>", " ".join(text.split()))
