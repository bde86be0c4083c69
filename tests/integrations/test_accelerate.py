"""Importing graphkiln breaks no import of Accelerate, whatever that package holds."""

import subprocess
import sys
import zipfile

import pytest

HOME = "accelerate/utils/dataclasses.py"
PACKAGES = {"accelerate/__init__.py": "", "accelerate/utils/__init__.py": "", "accelerate/utils/other.py": ""}
BACKENDS = "import enum; DynamoBackend = enum.StrEnum('B', 'NO')"


def output_of(script, folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return subprocess.check_output([sys.executable, "-W", "error", "-c", script], cwd=folder, text=True).strip()


@pytest.mark.parametrize(
    "imports", ["graphkiln, accelerate.utils.dataclasses", "accelerate.utils.dataclasses, graphkiln"]
)
@pytest.mark.parametrize("source", ["", "DynamoBackend = ('NO',)"])
def test_a_release_with_another_list_of_backends(imports, source, tmp_path):
    script = f"import {imports}; print(accelerate.utils.dataclasses.value)"
    assert output_of(script, tmp_path, PACKAGES | {HOME: f"value = 7; {source}"}) == "7"


def test_a_release_without_the_module_raises_the_usual_error(tmp_path):
    script = (
        "import graphkiln\ntry: import accelerate.utils.dataclasses\nexcept ImportError as error: print(error.name)"
    )
    assert output_of(script, tmp_path, PACKAGES) == "accelerate.utils.dataclasses"


def test_a_stand_in_for_the_package(tmp_path):
    script = "import sys, types; sys.modules['accelerate'] = types.ModuleType('accelerate'); import graphkiln; print(1)"
    assert output_of(script, tmp_path, {}) == "1"


def test_modules_that_share_a_loader(tmp_path):
    with zipfile.ZipFile(tmp_path / "packages.zip", "w") as archive:
        for name, text in (PACKAGES | {HOME: BACKENDS}).items():
            archive.writestr(name, text)
    script = (
        "import sys; sys.path.insert(0, 'packages.zip')\n"
        "import graphkiln, accelerate.utils.dataclasses as home, accelerate.utils.other\n"
        "print(home.DynamoBackend('GRAPHKILN').value)"
    )
    assert output_of(script, tmp_path, {}) == "GRAPHKILN"
