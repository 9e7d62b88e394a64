"""The reference pages name all that there is, and every link in the manual leads somewhere."""

import importlib
import inspect
import operator
import re
import subprocess
import sys

import pytest

from map_agent.questions.protocols import PROTOCOLS
from oddgrid.bench.sources import GENERATED
from oddgrid.cli import config_file
from oddgrid.io.files import flatten
from oddgrid.vqa.sources import BENCHMARKS
from tests.docs import flags
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_page_of_flags_is_up_to_date():
    assert flags.PAGE.read_text() == flags.render(), "run python -m tests.docs.flags"


@pytest.mark.parametrize(("bench", "names"), [("oddgrid", GENERATED), ("uhr_micro", PROTOCOLS), ("vqa", BENCHMARKS)])
def test_help_names_every_choice_and_does_not_wait_for_jax(bench, names):
    command = [sys.executable, "-X", "importtime", ROOT / "eval.py", f"--bench={bench}", "--help"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True)
    assert set(names) < set(re.findall(r"\w+", shown.stdout))
    assert "argparse" in shown.stderr and not re.search(r"\| +jax$", shown.stderr, re.M)


def test_the_signatures_of_the_api_are_the_codes():
    sections = re.findall(r"^## `(\S+)`\n(.*?)(?=^## |\Z)", (ROOT / "docs/api.md").read_text(), re.M | re.S)
    listed = [
        (package, *call)
        for package, text in sections
        for call in re.findall(r"^([\w.]+)\((.*?)\)(?:  #|$)", text, re.M)
    ]
    assert len(listed) > 25
    for package, name, arguments in listed:
        real = list(inspect.signature(operator.attrgetter(name)(importlib.import_module(package))).parameters)
        shown = re.findall(r"(?:^|, )([a-z_]+)", arguments)
        assert [one for one in real if one in shown] == shown and ("..." in arguments or real == shown), name


@pytest.mark.parametrize(
    ("config", "page"), [("grpo_curriculum", "training"), ("vqa", "your-data"), ("zoom_grpo", "zoom")]
)
def test_every_config_key_is_on_its_page(config, page):
    keys = flatten(config_file.load(*config_file.locate(f"{config}:smolvlm")))
    if page != "training":
        keys = [key.removeprefix("task.") for key in keys if key.startswith("task.") and key != "task.name"]
    named = set()
    for line in (ROOT / f"docs/{page}.md").read_text().splitlines():
        section = ""
        for name in re.findall(r"`([\w.*]+)`", line):  # `.key` belongs to the section of the key before it.
            named.add(name := section + name if name.startswith(".") else name)
            section = name.rpartition(".")[0].removesuffix(".ranges") or section
    assert [key for key in keys if not {key, f"{key.rpartition('.')[0]}.*"} & named] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert anchor in ["", *(re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings)], path
