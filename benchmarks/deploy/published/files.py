"""The files of the table: downloaded, taken from their packages, or written by ONNX Runtime's and optimum's tools."""

import functools
import importlib.util
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

from benchmarks.deploy.pretrained import MINILM, VOICE, sentence_inputs, voice_inputs
from benchmarks.deploy.quantizers import Calls

Feed = dict[str, Any]
KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
WHISPER, T5, RESNET = "openai/whisper-tiny", "google-t5/t5-small", "microsoft/resnet-50"
_PAST = 20  # tokens


class PublishedFile(NamedTuple):
    """`path` makes the file in a folder. A quantised file is held to the results of the float one, `original`."""

    path: Callable[[Path], Path]
    feed: Callable[[Path], Feed]
    original: str | None = None


def downloaded(repository: str, name: str, folder: Path) -> Path:
    return Path(hf_hub_download(repository, name))


def packaged(package: str, name: str, folder: Path) -> Path:
    spec: Any = importlib.util.find_spec(package)
    return Path(spec.origin).parent / name


def exported(repository: str, folder: Path) -> Path:
    """The folder of optimum's export."""
    if not (target := folder / repository.replace("/", "--")).exists():
        from optimum.exporters.onnx import main_export

        main_export(repository, draft := target.with_name("draft"), do_validation=False)
        draft.rename(target)
    return target


def _written(name: str, write: Callable[[Path, Path], None], source: Callable[[Path], Path], folder: Path) -> Path:
    if not (target := folder / f"{name}.onnx").exists():
        write(source(folder), folder / "draft.onnx")
        shutil.move(folder / "draft.onnx", target)
    return target


def _optimised(level: int, source: Path, target: Path) -> None:
    """optimum's levels: 1 is ONNX Runtime's basic rewrites, 2 adds its fusions, and 3 approximates GELU."""
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_model

    options = FusionOptions("bert")
    options.enable_gelu_approximation = level == 3
    model = optimize_model(str(source), "bert", 12, 384, options, min(level, 2), only_onnxruntime=level == 1)
    model.save_model_to_file(str(target))


def _halved(source: Path, target: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def _in_blocks(source: Path, target: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    (quantizer := MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)).process()
    quantizer.model.save_model_to_file(str(target))


def _as_bnb4(source: Path, target: Path) -> None:
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    (quantizer := MatMulBnb4Quantizer(onnx.load(source), MatMulBnb4Quantizer.NF4, 64)).process()
    quantizer.model.save_model_to_file(str(target))


def _calibrated(form: quantization.QuantFormat, source: Path, target: Path) -> None:
    calls, unsigned = Calls(iter([_noise((1, 3, 224, 224), source)])), quantization.QuantType.QUInt8
    quantization.quantize_static(source, target, calls, form, per_channel=True, activation_type=unsigned)


def _named(path: Path, arrays: list[Any]) -> Feed:
    graph = onnx.load(path, load_external_data=False).graph
    return dict(zip((port.name for port in graph.input), arrays, strict=False))


def _normal(*shape: int) -> Any:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _noise(shape: tuple[int, ...], path: Path) -> Feed:
    return _named(path, [_normal(*shape)])


def kokoro_feed(seed: int, length: int = 30) -> Feed:
    """The style is random, since the voices are separate files."""
    generator = np.random.default_rng(seed)
    tokens, style = (
        np.pad(generator.integers(43, 157, (1, length)), ((0, 0), (1, 1))),
        generator.normal(0, 0.1, (1, 256)),
    )
    return {"input_ids": tokens, "style": style.astype(np.float32), "speed": np.ones(1, np.float32)}


def _speech_frame(path: Path) -> Feed:
    return {"input": _normal(1, 576) / 10, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}


def _decoding_step(source_length: int, path: Path) -> Feed:
    """One token, with the past that the model itself gives for a prompt."""
    session = onnxruntime.InferenceSession(path)
    shapes = {port.name: port.shape for port in session.get_inputs()}
    feed = {name: _normal(1, shape[1], 0, shape[3]) for name, shape in shapes.items() if name.startswith("past")}
    feed |= {
        "input_ids": np.arange(100, 100 + _PAST)[None],
        "encoder_hidden_states": _normal(1, source_length, shapes["encoder_hidden_states"][2]) / 4,
        "encoder_attention_mask": np.ones((1, source_length), np.int64),
        "cache_position": np.arange(_PAST),
        "use_cache_branch": np.array([False]),
    }
    results = zip(session.get_outputs(), session.run(None, {name: feed[name] for name in shapes}), strict=True)
    feed |= {port.name.replace("present", "past_key_values"): result for port, result in results}
    feed |= {"input_ids": np.array([[500]]), "cache_position": np.array([_PAST]), "use_cache_branch": np.array([True])}
    return {name: feed[name] for name in shapes}


def _files() -> dict[str, PublishedFile]:
    partial = functools.partial
    minilm, images = partial(downloaded, MINILM, "onnx/model.onnx"), partial(_noise, (1, 3, 224, 224))

    def sentences(path: Path) -> Feed:
        return _named(path, sentence_inputs(5, 37))

    def speech(path: Path) -> Feed:
        return kokoro_feed(0)

    def from_optimum(repository: str, name: str) -> Callable[[Path], Path]:
        return lambda folder: exported(repository, folder) / f"{name}.onnx"

    def variant(name: str, write: Callable[[Path, Path], None]) -> dict[str, PublishedFile]:
        base = files[original := name.split("-")[0]]
        return {name: PublishedFile(partial(_written, name, write, base.path), base.feed, original)}

    def recogniser(name: str, *shape: int) -> PublishedFile:
        return PublishedFile(partial(packaged, "rapidocr", f"models/{name}.onnx"), partial(_noise, shape))

    files = {"minilm": PublishedFile(minilm, sentences)}
    files |= variant("minilm-fp16", _halved)
    for level in (1, 2, 3):
        files |= variant(f"minilm-O{level}", partial(_optimised, level))
    files["minilm-int8"] = PublishedFile(partial(downloaded, MINILM, "onnx/model_quantized.onnx"), sentences, "minilm")
    files |= variant("minilm-q4", _in_blocks) | variant("minilm-bnb4", _as_bnb4)
    files["resnet50"] = PublishedFile(from_optimum(RESNET, "model"), images)
    for form in ("QDQ", "QOperator"):
        files |= variant(f"resnet50-{form}", partial(_calibrated, quantization.QuantFormat[form]))
    return files | {
        "kokoro": PublishedFile(partial(downloaded, KOKORO, "onnx/model.onnx"), speech),
        "kokoro-int8": PublishedFile(partial(downloaded, KOKORO, "onnx/model_quantized.onnx"), speech, "kokoro"),
        "piper": PublishedFile(partial(downloaded, *VOICE), lambda path: _named(path, voice_inputs(60))),
        "silero-vad": PublishedFile(partial(packaged, "silero_vad", "data/silero_vad.onnx"), _speech_frame),
        "rapidocr-det": recogniser("PP-OCRv6_det_small", 1, 3, 736, 960),
        "rapidocr-cls": recogniser("ch_ppocr_mobile_v2.0_cls_mobile", 6, 3, 48, 192),
        "rapidocr-rec": recogniser("PP-OCRv6_rec_small", 6, 3, 48, 320),
        "whisper-decoder": PublishedFile(from_optimum(WHISPER, "decoder_model_merged"), partial(_decoding_step, 1500)),
        "t5-decoder": PublishedFile(from_optimum(T5, "decoder_model_merged"), partial(_decoding_step, 32)),
    }


FILES = _files()


def prepare(name: str, folder: Path) -> Path:
    """Gives the model's path, and writes its call as `<name>.npz`."""
    path = FILES[name].path(folder)
    if not (folder / f"{name}.npz").exists():
        np.savez(folder / f"{name}.npz", **FILES[name].feed(path))
    return path
