"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from stream import Experiment
from stream.cli import app
from tests.support.processes import until
from tests.support.traffic import running

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def test_the_examples_run_against_a_learner_and_a_worker(site):
    (checkout,) = blocks(ROOT / "README.md", "toml")
    (site.folder / "checkout.toml").write_text(checkout)
    learner = running(site, checkout)
    worker = site.worker().ready()

    def run(*command):
        command = [part.replace("http://127.0.0.1:8080", worker.url) for part in command]
        done = subprocess.run(command, cwd=site.folder, env=os.environ | site.variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    (requests,) = (block for block in blocks(ROOT / "README.md", "sh") if block.startswith("curl"))
    assert '"accepted":1' in run("sh", "-ec", requests)
    until(lambda: learner.metric("mvt_conversions_total", fate="matched") == 1)
    for page in PAGES:
        if code := "\n".join(blocks(page, "python")):
            run(sys.executable, "-c", code)
    assert not learner.metric("mvt_dead_letters_total")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_experiment_files_load_and_links_resolve(page, tmp_path):
    for text in blocks(page, "toml"):
        if text.startswith("name ="):
            (tmp_path / "page.toml").write_text(text)
            assert Experiment.load(tmp_path / "page.toml").slots
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_every_page_and_command_is_listed():
    readme, commands = (ROOT / "README.md").read_text(), (ROOT / "docs" / "commands.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    assert [command.name for command in app.registered_commands if f"`{command.name}" not in commands] == []
