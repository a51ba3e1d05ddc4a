"""Gives pip the extras in pyproject.toml. One installs a package from this checkout, which needs an absolute path."""

import tomllib
from pathlib import Path

from setuptools import setup

ROOT = Path(__file__).resolve().parent
extras = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["manibench"]["extras"]
setup(extras_require={name: [each.format(checkout=ROOT.as_uri()) for each in needs] for name, needs in extras.items()})
