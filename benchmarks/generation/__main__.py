"""`python -m benchmarks.generation`"""

import argparse
import importlib
import sys
from pathlib import Path

from benchmarks.generation.files import GGUF_TYPES, MODELS

PARTS = "speed", "divergence", "speech"

parser = argparse.ArgumentParser(description=sys.modules["benchmarks.generation"].__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="whose speed is measured")
parser.add_argument("--precisions", nargs="+", choices=GGUF_TYPES, default=list(GGUF_TYPES))
parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-bench and llama-quantize")
parser.add_argument("--folder", type=Path, default=Path("build/generation"), help="keeps the models' files")
options = parser.parse_args()
options.folder.mkdir(parents=True, exist_ok=True)
for part in options.parts:
    importlib.import_module(f"benchmarks.generation.{part}").report(options)
