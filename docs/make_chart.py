"""Draw the README's chart from the tables of benchmarks.md: `python docs/make_chart.py`."""

from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent
ROWS = {
    "state": "PushCube",
    "PickCube": "PickCube",
    "StackCube": "StackCube",
    "PegInsertionSide": "PegInsertionSide",
    "128 × 128 camera": "PushCube, 128 × 128 camera",  # noqa: RUF001
}
"""The first cell of each row that is drawn, and its label."""


def read_rates() -> dict[str, tuple[float, float]]:
    """For each label, our steps a second and how many times ManiSkill's that is."""
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    rows = [[cell.strip().replace(",", "") for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|")]
    first = {row[0]: row for row in reversed(rows)}
    return {label: (float(first[name][1]), float(first[name][-1])) for name, label in ROWS.items()}


def draw() -> None:
    rates = read_rates()
    figure = Figure(figsize=(7, 2.3), layout="constrained")
    axes, places = figure.subplots(), range(len(rates))
    ours = axes.barh([y - 0.2 for y in places], [rate for rate, _ in rates.values()], 0.4, color="#0072B2")
    theirs = axes.barh([y + 0.2 for y in places], [rate / times for rate, times in rates.values()], 0.4, color="#E69F00")
    axes.bar_label(ours, [f"{times:.0f} times" for _, times in rates.values()], padding=3, fontsize=9)
    axes.set_yticks(places, list(rates))
    axes.invert_yaxis()
    axes.margins(x=0.14)
    axes.set_xlabel("env steps a second, on 2 CPU cores")
    axes.legend([ours, theirs], ["manibench", "ManiSkill on the same cores"], frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=130)


if __name__ == "__main__":
    draw()
