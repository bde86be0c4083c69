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

ROOT = Path(__file__).parents[2]
PAGES = {each.name: each for each in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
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
    rows = dict(re.findall(r"^\| `(\w+)(\(.*?\))?` \|", PAGES["api.md"].read_text(), re.MULTILINE))
    assert {name for name in rows if not name.isupper()} == set(graphkiln.__all__)
    for name, written in rows.items():
        if written:
            parameters = inspect.signature(getattr(graphkiln, name)).parameters.values()
            assert written == str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))
