"""The time from before `import graphkiln` to steady steps, with an empty cache and a filled one, against Inductor.

PyTorch and the model's package are imported, and the model and its optimizer are made, before the clock starts.
"""

import argparse
import compileall
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.timing import seconds_of
from benchmarks.workloads import TRAINING, Adapter, Workload, tokens

LORA = "smollm2-lora"  # Its batches vary in length.
LENGTHS = 64, 48, 80
FIRST_STEPS = 3


def _lora() -> Workload:
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M", dtype=torch.float32)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    loss = Adapter(adapted.train(), lambda m, ids: m(input_ids=ids, labels=ids, use_cache=False).loss)
    return Workload(loss, (), torch.optim.AdamW)


def _step(engine: str, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    if engine == "graphkiln":
        import graphkiln

        return graphkiln.train_step(model, optimizer, strict=True)
    compiled = torch.compile(model)

    def step(*inputs: torch.Tensor) -> None:
        compiled(*inputs).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def start_seconds(name: str, engine: str) -> float:
    """The imports and the first three steps, less the same steps once they are steady."""
    torch.manual_seed(0)
    workload = _lora() if name == LORA else TRAINING[name](1)
    batches = [tokens(2, n, 1000)[:1] for n in LENGTHS] if name == LORA else [workload.inputs] * FIRST_STEPS
    assert workload.optimizer
    optimizer = workload.optimizer([x for x in workload.model.parameters() if x.requires_grad], fused=True)
    start = time.perf_counter()
    step = _step(engine, workload.model, optimizer)
    for batch in batches:
        step(*batch)
    return time.perf_counter() - start - seconds_of(lambda: [step(*batch) for batch in batches])


def cold_and_warm(name: str, engine: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"GRAPHKILN_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
        command = [sys.executable, "-m", "benchmarks.startup", name, "--worker", engine]
        cold, *warm = (float(subprocess.check_output(command, env=environment).split()[-1]) for _ in range(3))
    return cold, min(warm)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TRAINING), help=f"of {', '.join(TRAINING)} and {LORA}")
    parser.add_argument("--alone", action="store_true", help="leave Inductor out")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(start_seconds(*options.names, options.worker))  # type: ignore[call-arg]
        return
    package = importlib.util.find_spec("graphkiln")
    assert package and package.origin
    compileall.compile_dir(os.path.dirname(package.origin), quiet=1)  # As pip has done for PyTorch.
    rows = []
    print("| seconds | cold | warm |" + " Inductor cold | Inductor warm |" * (not options.alone))
    for name in options.names:
        rows.append(cold_and_warm(name, "graphkiln") + (() if options.alone else cold_and_warm(name, "inductor")))
        print("|", name, "|", *(f"{seconds:.2f} |" for seconds in rows[-1]))
    for column, kind in enumerate(() if options.alone else ("cold", "warm")):
        ratios = [row[column + 2] / row[column] for row in rows]
        print(f"{kind}: {statistics.geometric_mean(ratios):.1f}x shorter, and at least {min(ratios):.1f}x")


if __name__ == "__main__":
    main()
