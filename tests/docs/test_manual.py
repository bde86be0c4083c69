"""Runs the Python examples of the README and of docs/, and holds the manual to the code.

A page's examples run in order in one namespace, which starts with what `setting.py` makes up. An example
that needs what a test lacks follows a line `<!-- not run: why -->`, and is only compiled.
"""

import inspect
import re
import sys
from pathlib import Path
from types import ModuleType

import pytest
from setting import made_up_names

import graphkiln

ROOT = Path(__file__).resolve().parents[2]
PAGES = {
    page.relative_to(ROOT).as_posix(): page
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md")))
}
EXAMPLE = re.compile(r"^(<!-- not run: .+ -->\n)?```python\n((?s:.*?))^```$", re.MULTILINE)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if EXAMPLE.search(page.read_text())])
def test_a_pages_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = PAGES[name].read_text()
    module = ModuleType(f"manual_{PAGES[name].stem.replace('-', '_')}")
    monkeypatch.setitem(sys.modules, module.__name__, module)  # Dynamo finds a function's globals by importing them.
    with made_up_names() as names:
        vars(module).update(names)
        for example in EXAMPLE.finditer(text):
            # Blank lines give a traceback the page's own line numbers.
            code = compile("\n" * text.count("\n", 0, example.start(2)) + example[2], str(PAGES[name]), "exec")
            if not example[1]:
                exec(code, vars(module))


def test_the_api_page_has_every_public_name_with_its_signature():
    rows = dict(re.findall(r"^\| `(\w+)(\(.*?\))?` \|", PAGES["docs/reference/api.md"].read_text(), re.MULTILINE))
    assert {name for name in rows if not name.isupper()} == set(graphkiln.__all__)
    for name, written in rows.items():
        if written:
            parameters = inspect.signature(getattr(graphkiln, name)).parameters.values()
            plain = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
            assert written == str(inspect.Signature(plain))


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_has_its_target_and_every_page_has_a_link():
    broken, linked = [], {ROOT / "README.md"}
    for name, page in PAGES.items():
        for link in re.findall(r"\]\((?!https?:)(.+?)\)", prose_of(page)):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            linked.add(target)
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{name}: {link}")
    assert not broken
    assert set(PAGES.values()) <= linked


def test_every_path_that_the_manual_names_exists():
    """A path starts at the repository's root or at the package's."""
    paths = {
        path for page in PAGES.values() for path in re.findall(r"`([\w.]+/(?:[\w/]*\.py|[\w/]*/)?)`", prose_of(page))
    }
    roots = ROOT, ROOT / "src/graphkiln"
    assert len(paths) > 50
    assert not {path for path in paths if not any((root / path).exists() for root in roots)}
