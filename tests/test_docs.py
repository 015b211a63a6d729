"""The manual's quick commands run as written, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["training.md", "layouts.md"])
def test_a_pages_opening_commands_work(page, tmp_path):
    commands = (ROOT / "docs" / page).read_text().split("```")[1].strip().splitlines()
    assert commands
    for command in commands:
        subprocess.run([sys.executable, "-m", "alexnet_jax", *shlex.split(command)[1:]], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
