"""The manual and the notebook, against the code."""

import base64
import importlib
import inspect
import re
import shlex
import shutil

import nbclient
import nbformat
import pytest

import build_api
from helpers import PICK_CUBE, ROOT, decode
from manibench import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def run_in_a_kernel(notebook, folder):
    return nbclient.NotebookClient(notebook, timeout=900, resources={"metadata": {"path": str(folder)}}).execute()


@pytest.mark.slow
def test_the_notebook_trains_and_plays_its_video_inline(tmp_path):
    notebook = run_in_a_kernel(nbformat.read(ROOT / "examples/quickstart.ipynb", 4), tmp_path)
    shown = [output["data"] for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
    assert sum("image/png" in data for data in shown) == 2
    (video,) = (data["text/html"] for data in shown if "<video" in data.get("text/html", ""))
    (tmp_path / "inline.mp4").write_bytes(base64.b64decode(re.search(r'base64,([^"]+)', video)[1]))
    assert len(decode(tmp_path / "inline.mp4")[0]) == 51
    assert any(re.search(r"'success_once': (0\.9|1\.0)", data["text/plain"]) for data in shown)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_a_pages_python_runs_in_a_notebook(tmp_path, monkeypatch, page):
    """Its blocks are cells, in order. The files that they name are there, and any training is cut short."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/NAME").mkdir(parents=True)
    shutil.copy(PICK_CUBE, "runs/NAME/final_ckpt.pt")
    cli.main(["demos", "PickCube-v1", "--count=4"])
    shorten = """
import dataclasses, manibench.baselines as baselines
def train(config, whole=baselines.train, **parts):
    brief = dict(total_timesteps=config.batch_size, num_eval_envs=2, protocol_episodes=0)
    return whole(dataclasses.replace(config, **brief), **parts)
baselines.train = train
"""
    cells = [nbformat.v4.new_code_cell(code) for code in (shorten, *blocks(page, "python"))]
    notebook = run_in_a_kernel(nbformat.v4.new_notebook(cells=cells), tmp_path)
    assert all(cell.execution_count for cell in notebook.cells)


def test_the_manuals_commands_have_only_flags_that_exist(capsys):
    helps, count = {}, 0
    scripts = (block.replace("\\\n", "") for page in PAGES for block in blocks(page, "sh"))
    for line in (line for script in scripts for line in script.splitlines()):
        line = re.sub(r"\S+ baselines/(\w+)\.py", lambda found: f"manibench {found[1].replace('_', '-')}", line)
        words = shlex.split(line.removeprefix("./run "), comments=True)
        if words[:1] != ["manibench"] or "--script" in words:
            continue
        command = words[1]
        for word in (word for word in words if word.startswith("--")):
            command = "ppo" if word == "--" else command
            if command not in helps:
                with pytest.raises(SystemExit, match="0"):
                    cli.main([command, "--help"])
                helps[command] = set(re.findall(r"--\w*", capsys.readouterr().out))
            assert word == "--" or {word, word.replace("--no_", "--")} & helps[command], line
            count += 1
    assert count > 60


def test_every_link_in_the_manual_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
            name, _, anchor = target.partition("#")
            file = page.parent / name if name else page
            assert file.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(encoding="utf-8"), re.M)
                anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
                assert anchor in anchors, (page.name, target)


def test_the_reference_is_that_of_todays_docstrings_and_every_public_class_has_one():
    assert (ROOT / "docs/api.md").read_text(encoding="utf-8") == build_api.page(), "Run python docs/build_api.py."
    exported = [
        value for name in build_api.PACKAGES for value in build_api.exported(importlib.import_module(name)).values()
    ]
    for kind in filter(inspect.isclass, [*exported, *build_api.REACHED]):
        assert vars(kind)["__doc__"], kind
        assert not kind.__doc__.startswith(f"{kind.__name__}("), kind  # What a dataclass makes up.


def test_nothing_tells_users_to_install_us_by_name():
    sources = [
        path for folder in ("envs", "data", "wrappers", "baselines", "cli") for path in (ROOT / folder).rglob("*.py")
    ]
    for path in PAGES + sources:
        assert not re.search(r"""pip install ['"]?manibench(?![/\w])""", path.read_text(encoding="utf-8")), path
