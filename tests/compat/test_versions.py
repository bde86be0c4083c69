import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from graphkiln.compat.probes import NEWEST_TESTED, OLDEST_TESTED

ROOT = Path(__file__).parents[2]


def pinned_in(name):
    return Version((ROOT / name).read_text().partition("torch==")[2])


def test_the_package_allows_the_tested_range_of_pytorch_and_no_more():
    oldest, newest = pinned_in("requirements-oldest.txt"), pinned_in("requirements-newest.txt")
    tested = Requirement(f"torch>={oldest},<{newest.major}.{newest.minor + 1}")
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    requirements = [Requirement(line) for lines in extras.values() for line in lines]
    assert {requirement for requirement in requirements if requirement.name == "torch"} == {tested}


def test_errors_quote_the_tested_range():
    assert Version(OLDEST_TESTED).release == pinned_in("requirements-oldest.txt").release[:2]
    assert Version(NEWEST_TESTED).release == pinned_in("requirements-newest.txt").release[:2]
