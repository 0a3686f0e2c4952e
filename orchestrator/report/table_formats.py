"""A table of results, and how its cells read on a page, in a spreadsheet and in LaTeX."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from metatrail.orchestrator.report.estimates import Estimate

Cell = str | int | float | Estimate | None

COLUMN_LETTERS, PAGE_LETTERS = 50, 90  # that fit a paper's column and page, in small type
SHRINK_TO_FIT = (
    r"\providecommand{\resizebox}[3]{#3}% With graphicx, the table shrinks to fit.",
    r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
)
FORMULA_STARTS = ("=", "+", "-", "@")
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # options, after a row's \\
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "ω": r"$\omega$",
    }
)


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    title: str
    header: list[str]
    rows: list[list[Cell]]
    caption: str = ""
    bold: set[tuple[int, int]] = field(default_factory=set)  # by row and column
    decimals: int = 2

    @property
    def numeric(self) -> list[bool]:
        """For each column."""
        columns = range(len(self.header))
        return [not any(isinstance(row[n], str) for row in self.rows) for n in columns]

    @property
    def texts(self) -> list[list[str]]:
        return [[shown(cell, self.decimals) for cell in row] for row in self.rows]

    def csv(self, notes: Sequence[str]) -> bytes:
        """An interval gets a column of its own, and the notes the last one."""
        columns = range(len(self.header))
        split = [any(isinstance(row[n], Estimate) for row in self.rows) for n in columns]
        lines: list[list[str | float | None]] = [[]]
        for name, in_two in zip(self.header, split, strict=True):
            lines[0] += [name, f"{name} ci95"] if in_two else [name]
        for row in self.rows:
            lines.append([])
            for cell, in_two in zip(row, split, strict=True):
                lines[-1] += cell[:2] if isinstance(cell, Estimate) else [cell] * (1 + in_two)
        remark = " ".join([self.caption, *notes]).strip()
        return csv_bytes([[*lines[0], "notes"], *([*line, remark] for line in lines[1:])])

    def latex(self, notes: Sequence[str]) -> bytes:
        numeric = self.numeric

        def cell(text: str, row: int, column: int) -> str:
            text = as_latex(text)
            if numeric[column] and text[1:]:
                text = re.sub("^-", "$-$", text)
            return rf"\textbf{{{text}}}" if (row, column) in self.bold else text

        body = [
            [cell(text, r, c) for c, text in enumerate(row)] for r, row in enumerate(self.texts)
        ]
        tabular = [
            rf"\begin{{tabular}}{{{''.join('r' if right else 'l' for right in numeric)}}}",
            r"\toprule",
            " & ".join(map(as_latex, self.header)) + r" \\",
            r"\midrule",
            *(" & ".join(row) + r" \\" for row in body),
            r"\bottomrule",
            r"\end{tabular}%",
        ]
        letters = sum(max(map(len, x)) + 3 for x in zip(self.header, *self.texts, strict=True))
        place = "table" if letters <= COLUMN_LETTERS else "table*"
        caption = " ".join([f"{self.title[:1].upper()}{self.title[1:]}.", self.caption, *notes])
        lines = [
            r"% Needs \usepackage{booktabs}",
            rf"\begin{{{place}}}",
            r"\centering\small",
            rf"\caption{{{as_latex(caption)}}}\smallskip",
            *(tabular if letters <= PAGE_LETTERS else [*SHRINK_TO_FIT, *tabular, "}"]),
            rf"\end{{{place}}}",
        ]
        return "".join(f"{line}\n" for line in lines).encode()


def shown(cell: Cell, decimals: int = 2) -> str:
    if isinstance(cell, Estimate):
        spread = "" if cell.ci95 is None else f" ± {shown(cell.ci95, decimals)}"
        return shown(cell.mean, decimals) + spread
    if isinstance(cell, float):
        return f"{cell:z.{decimals}f}" if abs(cell) < 1e7 else f"{cell:.2e}"
    if isinstance(cell, int):
        return f"{cell:,}"
    return "-" if cell is None else printable(cell)


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey and XML forbids."""
    return "".join(character if character.isprintable() else " " for character in text)


def as_text(label: str) -> str:
    """A label for a CSV file, with an apostrophe first if a spreadsheet would run it."""
    formula = label.startswith(("\t", "\r")) or label.lstrip().startswith(FORMULA_STARTS)
    return f"'{label}" if formula else label


def as_latex(text: str) -> str:
    return printable(text).translate(LATEX_ESCAPES)


def csv_bytes(rows: Iterable[Iterable[str | float | None]]) -> bytes:
    def cell(value: str | float | None) -> str | int | None:
        if isinstance(value, float):
            return f"{value:z.6g}"
        return as_text(value) if isinstance(value, str) else value

    def line(row: Iterable[str | float | None]) -> str:
        # The writer quotes a carriage return only while its own line ending has one.
        text = io.StringIO()
        csv.writer(text).writerow(map(cell, row))
        return text.getvalue().removesuffix("\r\n") + "\n"

    return "".join(map(line, rows)).encode()
