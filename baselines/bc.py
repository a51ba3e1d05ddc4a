"""Behaviour cloning, from state or pixels: `python baselines/bc.py --demos FILE.h5`. `--help` lists the flags."""

from collections.abc import Sequence

from manibench.baselines import plain_errors
from manibench.baselines.algorithms.bc.config import parse_args
from manibench.baselines.algorithms.bc.trainer import train


def main(argv: Sequence[str] | None = None, prog: str | None = None) -> None:
    with plain_errors():
        train(parse_args(argv, prog))


if __name__ == "__main__":
    main()
