"""Takes this machine's paths out of the findings, which are meant to be posted."""

import json
import re
import sys
import sysconfig
from pathlib import Path

_TEXT, _PICTURES = (".log", ".json", ".jsonl"), (".mp4", ".png")
_START = r"(?<![\w./>])"
_OTHER_PATH = re.compile(_START + r"(?:/[\w.+@~-]+)+/(?=[\w.+@~-])")


def make_postable(path: Path, findings: Path) -> None:
    """Rewrite a text file, or all those in a folder. A file of any other kind goes, unless it is a picture or a video.

    A run has checkpoints, a diff of the user's edits, and a TensorBoard log that is named after the host.
    """
    for file in filter(Path.is_file, [path, *path.rglob("*")]):
        if file.suffix in _TEXT:
            text = file.read_text(encoding="utf-8", errors="replace")
            file.write_text(_without_paths(text, findings), encoding="utf-8")
        elif file.suffix not in _PICTURES:
            file.unlink()


def _without_paths(text: str, findings: Path) -> str:
    """Well-known folders become labels, so that a traceback can still be read. Other paths keep their last name."""
    folders = [
        (Path.cwd(), "<current folder>"),
        (Path.home(), "<home>"),
        (Path(sys.base_prefix), "<python>"),
        (Path(sys.prefix), "<python>"),
        (Path(sysconfig.get_path("purelib")), "<site-packages>"),
        (Path(__file__).parents[2], "<manibench>"),
        (Path(__file__).resolve().parents[2], "<manibench>"),
        (findings, "<output>"),
    ]
    labels = {
        spelling: label
        for folder, label in folders
        for name in (str(folder), str(folder.resolve()))
        for spelling in (name, json.dumps(name)[1:-1])
        if folder.name
    }
    for spelling in sorted(labels, key=len, reverse=True):
        text = re.sub(rf"{_START}{re.escape(spelling)}(?![\w-])", labels[spelling], text)
    return _OTHER_PATH.sub("<folder>/", text)
