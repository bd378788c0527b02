import re

import pytest
from support import ROOT

from heldout.cli import app
from heldout.study.loading import load_study
from heldout.study.reference import generated
from heldout.study.site import load_site

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def first_block(page, tmp_path):
    (path := tmp_path / "example.yaml").write_text(
        re.search(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)[1]
    )
    return path


def test_the_examples_load(tmp_path):
    assert len(load_study(first_block("study-file.md", tmp_path)).runs) == 6
    assert load_site(first_block("cluster.md", tmp_path)).nodes["h100"].runs_per_gpu == 2


def test_the_generated_files_are_current():
    assert generated() == {path: (ROOT / path).read_text() for path in generated()}, "run `make schema`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands_exist(page):
    text = page.read_text()
    assert all((page.parent / target).exists() for target in re.findall(r"\]\(([\w/.-]+)[#)]", text))
    assert set(re.findall(r"`heldout ([a-z][a-z-]+)", text)) <= {command.name for command in app.registered_commands}
