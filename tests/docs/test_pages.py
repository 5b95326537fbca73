import importlib
import itertools
import json
import re
import runpy
from operator import attrgetter

import jsonschema
import pytest
from pages import PAGES, PROJECT, tokens
from ruamel.yaml import YAML

from simmaster.config.loading import load_config, plain_config, shipped_configs

SCHEMA = jsonschema.Draft7Validator(json.loads((PROJECT / "configs" / "schema.json").read_text()))


def anchors(page):
    titles = [inline.content for token, inline in itertools.pairwise(tokens(page)) if token.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def links(page):
    """The file and the anchor of each that stays within the project."""
    targets = [token.attrGet("href") or token.attrGet("src") for token in tokens(page)]
    parts = [target.partition("#") for target in targets if target and "://" not in target]
    return [((page.parent / name).resolve() if name else page, anchor) for name, _, anchor in parts]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert [link for link in links(page) if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))] == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "docs/gpu.md", "CONTRIBUTING.md"])
def test_every_file_and_function_that_a_page_names_exists(page):
    named = re.findall(r"`([\w/]+\.py)`((?:: `[\w.]+`(?:, `[\w.]+`(?!:))*)?)", (PROJECT / page).read_text())
    named = [(file, names) for file, names in named if not file.startswith(("tests/", "scripts/", "simulators.py"))]
    assert named
    for file, names in named:
        module = importlib.import_module(f"simmaster.{file.removesuffix('.py').replace('/', '.')}")
        for name in re.findall(r"[\w.]+", names):
            assert attrgetter(name)(module)


def test_the_index_has_every_page():
    readme = PROJECT / "README.md"
    assert {*PAGES} - {file for file, _ in links(readme)} == {readme}


@pytest.mark.parametrize("script", ["generate_reference.py", "generate_api.py"])
def test_the_generated_files_are_current(script):
    files = runpy.run_path(PROJECT / "scripts" / script)["files"]()
    assert [path.name for path, text in files.items() if path.read_text() != text] == [], "run `make docs`"


@pytest.mark.parametrize("path", shipped_configs().values(), ids=shipped_configs())
def test_the_schema_takes_a_shipped_config_as_written_and_as_saved(path):
    SCHEMA.validate(YAML(typ="safe", pure=True).load(path))
    SCHEMA.validate(plain_config(load_config(path)))


@pytest.mark.parametrize(
    "text",
    [
        "env: {cuont: 3}",
        "env: {count: 0}",
        "algorithm: {name: impala, clip: 0.2}",
        "algorithm: {gamma: 1.5}",
        "policies: {a: {recurrent: rnn}}",
    ],
)
def test_the_schema_refuses_what_a_run_would(text):
    assert not SCHEMA.is_valid(YAML(typ="safe", pure=True).load(text))
