"""The docs' tables and snippets against the code."""

import dataclasses
import re
import textwrap
from pathlib import Path

from cfgcache.integrations.diffusers.families import built_in
from cfgcache.report import Report
from tests.fixtures.harness import CASES, build
from tests.fixtures.offloaded_pipelines import OFFLOADED

ROOT = Path(__file__).parents[1]


def support_table():
    text = (ROOT / "docs" / "families.md").read_text()
    rows = "".join(re.findall(r"^\| Family \|.*\n.*\n((?:\|.*\n)+)", text, re.MULTILINE)).splitlines()
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def test_the_support_table_is_the_registry():
    rows = {family: saves.split(", ") for family, saves, *_ in support_table() if family}
    assert set(rows) == {family.name for family in built_in().values()}
    for family in built_in().values():
        declared = {"packing": family.pack or family.blockwise, "modulation": family.modulation}
        declared |= {"text stages": family.text_stages, "image stages": family.image_inputs}
        assert {saving for saving in declared if declared[saving]} == set(rows[family.name]) & set(declared), (
            family.name
        )


def test_each_family_is_tested():
    cases = *map(build, CASES), *(make() for make in OFFLOADED.values())
    assert {type(case.denoiser).__name__ for case in cases} == set(built_in())


def test_every_field_of_the_report_is_described():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [field.name for field in dataclasses.fields(Report) if f"`{field.name}`" not in text] == []


def test_the_registration_snippet_is_the_examples():
    snippet = re.search(r"^register_family\(.*?^\)", (ROOT / "docs" / "own-model.md").read_text(), re.M | re.S)[0]
    assert textwrap.indent(snippet, "    ") in (ROOT / "examples" / "own_model.py").read_text()
