"""A table as CSV and as LaTeX. In both, a user's text stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from manibench.baselines.evaluation.intervals import Estimate
from manibench.cli.table import cell_text

Rows = Sequence[Mapping[str, Any]]

_LATEX = {letter: f"\\{letter}" for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}", '"': r"\texttt{\char34}",
    "[": "{[}", "*": "{*}",  # At the start of a row, they would belong to the line break before it.
}  # fmt: skip
_LIGATURE = re.compile(r"([-',])(?=\1)")
_LABELS = ("task", "run", "condition")
"""The columns that say what a row is of."""


def as_csv(rows: Rows) -> str:
    """An estimate takes three columns of numbers."""
    flat = [dict(pair for name, value in row.items() for pair in _csv_cells(name, value)) for row in rows]
    text = io.StringIO()
    widest = max(flat, key=len)
    writer = csv.DictWriter(text, list(widest), lineterminator="\n")
    writer.writeheader()
    writer.writerows(flat)
    return text.getvalue()


def _csv_cells(name: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Estimate):
        return list(zip((name, f"{name}_low", f"{name}_high"), value, strict=True))
    if isinstance(value, str):  # A spreadsheet would run what starts as a formula does.
        return [(name, f"'{text}" if (text := cell_text(value)).lstrip().startswith(tuple("=+-@")) else text)]
    return [(name, value)]


def as_latex(rows: Rows) -> str:
    """As wide as the line, for the packages booktabs and tabularx.

    To fit a column, the rows' labels but the last become headings, and the column `notes` becomes numbered notes.
    """
    *headings, label = (name for name in rows[0] if name in _LABELS)
    values = [name for name in rows[0] if name not in (*_LABELS, "notes")]
    notes = list(dict.fromkeys(row["notes"] for row in rows if row["notes"]))
    columns = "".join(r">{\raggedright}p{6em}" if name == "each_seed" else "l" for name in values)
    titles = [_escaped(name.replace("_", " ")).replace(" ", r"\strut\\", 1) for name in (label, *values)]
    lines = [
        r"\begingroup\scriptsize\raggedright\setlength{\tabcolsep}{3pt}",
        r"\begin{tabularx}{\linewidth}{@{}>{\raggedright}X" + columns + "@{}}",
        r"\toprule",
        _latex_row([rf"\shortstack[l]{{{title}\strut}}" for title in titles]),
    ]
    last_heading = None
    for row in rows:
        cells = {name: _latex_cell(value) for name, value in row.items()}
        if row["notes"]:
            cells["run"] += rf"\textsuperscript{{{notes.index(row['notes']) + 1}}}"
        if (heading := ": ".join(cells[name] for name in headings)) != last_heading:
            lines.append(r"\midrule")
            if heading:
                lines.append(_latex_row([rf"\multicolumn{{{len(titles)}}}{{@{{}}p{{\linewidth}}@{{}}}}{{{heading}}}"]))
        last_heading = heading
        lines.append(_latex_row([cells[name] for name in (label, *values)]))
    lines += [r"\bottomrule", r"\end{tabularx}"]
    lines += [rf"\par\textsuperscript{{{number}}}{_escaped(note)}" for number, note in enumerate(notes, 1)]
    return "\n".join([*lines, r"\par\endgroup", ""])


def _latex_cell(value: Any) -> str:
    if isinstance(value, Estimate):
        return rf"{100 * value.mean:.0f}\% ({100 * value.low:.0f}--{100 * value.high:.0f})"
    return _escaped(value)


def _latex_row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \tabularnewline"


def _escaped(value: Any) -> str:
    return _LIGATURE.sub(r"\1{}", cell_text(value).translate(str.maketrans(_LATEX)))
