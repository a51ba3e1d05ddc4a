"""Prints results as Markdown tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    cells = [{name.replace("_", " "): _text(value) for name, value in row.items()} for row in rows]
    return tabulate(cells, headers="keys", tablefmt="github", disable_numparse=True)


def print_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    print(f"\n{title}\n\n{format_table(rows)}", flush=True)


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
