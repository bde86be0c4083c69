"""What the scaling benchmark measures. A case is one workload on one engine, at one precision and thread count."""

from typing import NamedTuple

LARGE_TRAINING = "train-bert-mini", "train-llama-mini", "train-resnet18", "train-bert-base"
SMALL_TRAINING = "train-mlp", "train-recurrent", "train-wide-deep"
LATENCY = "minilm-1x16", "minilm-1x128", "bert-base-1x128", "resnet50"
PRODUCTS = "linear-16x1024x4096", "linear-128x768x3072", "linear-2048x2048x2048"  # rows, depth and columns
MACHINE = "machine"  # its peak arithmetic and bandwidth, which bound any program's efficiency
USUAL_WORKLOADS = MACHINE, *LATENCY, *LARGE_TRAINING, *SMALL_TRAINING
WORKLOADS = *USUAL_WORKLOADS, *PRODUCTS
OURS = "graphkiln"
ENGINES = OURS, "onnxruntime", "eager", "eager-tuned", "inductor", "inductor-tuned", "jax"
PRECISIONS = "float32", "bfloat16", "int8"
LARGE_BATCH_FACTOR = 4


class Case(NamedTuple):
    workload: str
    precision: str
    engine: str
    threads: int

    def __str__(self) -> str:
        return "/".join(map(str, self))

    @staticmethod
    def parse(text: str) -> "Case":
        workload, precision, engine, threads = text.split("/")
        return Case(workload, precision, engine, int(threads))

    @property
    def is_training(self) -> bool:
        return self.workload in LARGE_TRAINING + SMALL_TRAINING

    @property
    def model(self) -> str:
        return self.workload.removeprefix("train-")

    @property
    def exists(self) -> bool:
        if self.workload == MACHINE:
            return (self.engine, self.precision) == (OURS, "float32")
        if self.engine == "jax":
            return self.workload in SMALL_TRAINING and self.precision == "float32"
        if self.is_training:
            return self.engine != "onnxruntime" and self.precision != "int8"
        if self.engine == "onnxruntime":
            return self.precision != "bfloat16"
        return not self.engine.endswith("-tuned") and (self.engine, self.precision) != ("inductor", "int8")
