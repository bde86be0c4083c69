"""The report as one HTML page. Its data is JSON that the script shows as text, so no name can become markup."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from importlib import resources
from string import Template
from typing import Any

from graphkiln.diagnostics.page.contents import ProgramContents
from graphkiln.ir.locations import quoted
from graphkiln.runtime.program import BoundProgram, Kernel


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text("utf-8")


def page_text(
    programs: Sequence[BoundProgram], kernels: Sequence[Kernel], remarks: Sequence[Mapping[str, Any]], compilations: int
) -> str:
    """`kernels` are those of all the programs, in order."""
    remaining = iter(kernels)
    data = {
        "programs": [ProgramContents(bound, remaining).as_data() for bound in programs],
        "remarks": [{**remark, "text": quoted(remark["source"])} for remark in remarks],
        "compilations": compilations,
    }
    script = _asset("page.js")
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
