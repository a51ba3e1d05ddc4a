"""Prints results as Markdown tables."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

_MARKUP = re.compile(r"[\\|`*<>\[\]&$~]|(?<![^\W_])_|_(?![^\W_])")
"""Underscores within a word mean nothing in Markdown."""
_BAR = re.compile(r"\|")


def format_table(rows: Sequence[Mapping[str, Any]], for_a_terminal: bool = False) -> str:
    """A cell stays on one line and in its column. Unless it is for a terminal, Markdown shows it just as it is."""
    special = _BAR if for_a_terminal else _MARKUP
    cells = [
        {name.replace("_", " "): special.sub(r"\\\g<0>", cell_text(value)) for name, value in row.items()}
        for row in rows
    ]
    return tabulate(cells, headers="keys", tablefmt="github", disable_numparse=True)


def print_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    print(f"\n{title}\n\n{format_table(rows, for_a_terminal=True)}", flush=True)


def cell_text(value: Any) -> str:
    """On one line."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    text = "" if value is None else str(value)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
