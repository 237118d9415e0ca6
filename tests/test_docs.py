"""The docs' tables and snippets against the code."""

import dataclasses
import re
import textwrap
from pathlib import Path

import cfgcache
from cfgcache.integrations.diffusers.families import built_in
from cfgcache.report import Report
from tests.fixtures.harness import CASES, build
from tests.fixtures.offloaded_pipelines import OFFLOADED

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]


def test_the_support_table_is_the_registry():
    table = re.search(r"^\| Saving \|.*\n.*\n((?:\|.*\n)+)", (ROOT / "docs" / "models.md").read_text(), re.M)[1]
    rows = ([cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines())
    listed = {saving: set(names.split("; ")) for saving, _, names in rows}
    families = built_in().values()
    assert set().union(*listed.values()) == {family.name for family in families}
    assert listed["Packing"] == {family.name for family in families if family.pack or family.blockwise}
    assert listed["Modulation"] == {family.name for family in families if family.modulation}
    assert listed["Text stages"] == {family.name for family in families if family.text_stages}
    assert listed["Image stages"] == {family.name for family in families if family.image_inputs}


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page.name, path, anchor)


def test_the_changelog_begins_with_this_version():
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1] == cfgcache.__version__


def test_each_family_is_tested():
    cases = *map(build, CASES), *(make() for make in OFFLOADED.values())
    assert {type(case.denoiser).__name__ for case in cases} == set(built_in())


def test_every_field_of_the_report_is_described():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [field.name for field in dataclasses.fields(Report) if f"`{field.name}`" not in text] == []


def test_the_registration_snippet_is_the_examples():
    snippet = re.search(r"^register_family\(.*?^\)", (ROOT / "docs" / "own-code.md").read_text(), re.M | re.S)[0]
    assert textwrap.indent(snippet, "    ") in (ROOT / "examples" / "own_model.py").read_text()
