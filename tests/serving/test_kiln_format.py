"""The `.kiln` file: that version 1 stays readable, and that no file can do harm."""

import copy
import json
import os
import random
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from onnx_models import assert_same, floats, session_of

import graphkiln
from graphkiln.serving.kiln import opset, writer

HERE = Path(__file__).parent
# Never write these two again: they stand for the files that users hold.
VERSION_1, VERSION_1_CALLS = HERE / "version1.kiln", HERE / "version1.npz"
WHOLE = VERSION_1.read_bytes()


def manifest_of(data):
    return json.loads(data[struct.unpack_from("<Q", data, 16)[0] :])


def with_manifest(data, manifest):
    """The file as one would write it who means harm, with the right checksum."""
    start, text = struct.unpack_from("<Q", data, 16)[0], json.dumps(manifest).encode()
    return data[:12] + struct.pack("<IQQ", zlib.crc32(text), start, len(text)) + data[32:start] + text


def refused(data, reason):
    with pytest.raises(graphkiln.ModelError, match=reason):
        graphkiln.Session(data)


def test_a_version_1_file_gives_its_results_and_can_be_saved_again(tmp_path):
    (first := graphkiln.Session(VERSION_1)).save(tmp_path / "again.kiln")
    calls = np.load(VERSION_1_CALLS)
    for session in (first, graphkiln.Session((tmp_path / "again.kiln").read_bytes())):
        for call in ("small", "large"):
            feed = {port.name: calls[f"{call} {port.name}"] for port in session.get_inputs()}
            assert_same(session.run(None, feed), [calls[f"{call} {port.name}"] for port in session.get_outputs()])


def test_the_version_1_file_and_the_manual_have_every_op():
    used = set(re.findall(r'"op":"(\w+)"', WHOLE.decode("latin-1")))
    assert used == {*opset.PRIMITIVES, *opset.OTHERS, "literal", "check", "read_size", "switch", "loop"} - {
        *opset.FIRST_OPSETS
    }
    assert used <= set(re.findall(r"`(\w+)`", (HERE.parents[1] / "docs/reference/kiln-format.md").read_text()))


def test_every_truncation_and_flipped_bit_is_named(tmp_path):
    for length in [*range(5, 70, 3), *range(70, len(WHOLE), 997), len(WHOLE) - 1]:
        refused(WHOLE[:length], "cut short")
    (tmp_path / "empty.kiln").touch()
    refused(tmp_path / "empty.kiln", r"empty\.kiln: the file is cut short")
    refused(WHOLE + b"\n", "damaged")
    refused(WHOLE.replace(b"\r\n", b"\n"), "copied as text")
    tensors = [offset + nbytes - 1 for offset, nbytes, _ in manifest_of(WHOLE)["extents"]]
    for position in [*range(12, 32), *tensors, *range(len(WHOLE) - 1, len(WHOLE) - 9000, -499)]:
        refused(WHOLE[:position] + bytes([WHOLE[position] ^ 4]) + WHOLE[position + 1 :], "damaged|cut short")


def test_a_newer_file_asks_for_an_upgrade():
    refused(WHOLE[:8] + struct.pack("<I", 2) + WHOLE[12:], "format version 2.*Upgrade")
    refused(with_manifest(WHOLE, manifest_of(WHOLE) | {"opset": 4}), "op set 4.*Upgrade")


def test_saving_is_atomic_and_spares_an_open_session(tmp_path, monkeypatch):
    path, text = tmp_path / "model.kiln", "(int64[n] i) => (float[n, 300] y) { y = Gather(w, i) }"
    session_of(text, w=floats(9, 300)).save(path)
    first, other = graphkiln.Session(path), session_of(text, w=floats(2, 300))

    def fail(file, *_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*model\.kiln"):
        patch.setattr(writer, "write_container", fail)
        other.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert_same(graphkiln.Session(path)([8]), floats(9, 300)[8:])
    other.save(path)
    assert_same([first([8]), graphkiln.Session(path)([1])], [floats(9, 300)[8:], floats(2, 300)[1:]])


N, COUNT, ROW = {"size": 0}, {"size": 1}, {"size": 2}


def float32(shape):
    return {"dtype": "float32", "shape": shape}


def graph_of(parameters, nodes, outputs):
    """Each node is an op, its inputs, its results' shapes and its attributes."""
    listed = [
        {"op": op, "inputs": inputs, "attributes": rest, "source": None, "results": list(map(float32, shapes))}
        for op, inputs, shapes, rest in nodes
    ]
    return {"parameters": parameters, "nodes": listed, "outputs": outputs}


def crafted(nodes, sizes=()):
    """A file whose inputs are `float32[n]` and an int64, and whose output is its last value."""
    ports = [{"name": "x", "dtype": "float32", "shape": ["n"]}, {"name": "count", "dtype": "int64", "shape": []}]
    parameters = [float32([N]), {"dtype": "int64", "shape": []}]
    graph = graph_of(parameters, nodes, [1 + sum(len(each[2]) for each in nodes)])
    table = [["symbol", 0, 8], ["symbol", 0, 8], ["axis", 0], *sizes]
    manifest = {
        "opset": 1,
        "metadata": {},
        "inputs": ports,
        "outputs": [{"name": "y", "dtype": "float32", "shape": None}],
    }
    return with_manifest(
        WHOLE, manifest | {"weights": 0, "conditions": [], "graph": graph, "sizes": table, "extents": []}
    )


def view(shape, index):
    return "remap", [0], [shape], {"shape": shape, "index": [index]}


READ_COUNT = "read_size", [1], [], {"defines": [COUNT]}
FAR_SUM = [view([10**8], ROW), ("reduce", [1], [[]], {"combiner": "add", "axes": [0]})]


def switch(nodes, outputs, results, defines):
    return "switch", [1, 0], results, {"branches": [graph_of([float32([N])], nodes, outputs)], "defines": defines}


def loop(nodes, outputs, results, carries, defines):
    settings = {"carries": carries, "sequences": 0, "trips": 3, "conditional": False, "reverse": False}
    body = graph_of([float32(defines or [N])], nodes, outputs)
    return "loop", [0], results, {"body": body, "defines": defines, **settings}


@pytest.mark.parametrize(
    ("nodes", "sizes", "error"),
    [
        ([view([10**6], ROW)], [], graphkiln.InputError),
        ([view([N], {"size": 3})], [["+", ROW, -1]], graphkiln.InputError),
        ([view([N], {"size": 3})], [["*", ROW, 2**61]], graphkiln.InputError),
        ([view([{"size": 3}], 0)], [["+", N, -6]], graphkiln.InputError),
        ([view([{"size": 3}], 0)], [["+", N, -9]], graphkiln.ModelError),
        ([view([{"size": 4}], 0)], [["+", N, -4], ["//", 7, {"size": 3}]], graphkiln.InputError),
        ([("reshape", [0], [[1000, N]], {"shape": [1000, N]})], [], graphkiln.InputError),
        ([READ_COUNT, view([COUNT], ROW)], [], ValueError),
        ([READ_COUNT, view([1], COUNT)], [], ValueError),
        ([READ_COUNT, ("reshape", [0], [[COUNT]], {"shape": [COUNT]})], [], ValueError),
        ([switch(FAR_SUM, [2], [[]], [])], [], ValueError),
        ([loop(FAR_SUM, [2], [[3]], 0, [])], [], graphkiln.InputError),
        ([switch([view([10**7], 0)], [0, 1], [[COUNT], [COUNT]], [COUNT])], [], graphkiln.ModelError),
        ([switch([view([COUNT], 0)], [1], [[COUNT]], [COUNT])], [], graphkiln.ModelError),
        ([loop([view([10**7], 0)], [1, 0], [[COUNT], [3, COUNT]], 1, [COUNT])], [], graphkiln.ModelError),
        ([view([COUNT], 0)], [], graphkiln.ModelError),
        ([READ_COUNT, READ_COUNT, view([COUNT], 0)], [], graphkiln.ModelError),
        ([view([N], {"size": 3})], [["axis", 5]], graphkiln.ModelError),
        ([("host", [0], [[N]], {"call": "abort"})], [], graphkiln.ModelError),
        ([view([2**30, 2**30], 0)], [], graphkiln.ModelError),
        (
            [view([1], 0)],
            [["+", N, COUNT, 1], *(["*", {"size": n}, {"size": n}] for n in range(3, 60))],
            graphkiln.ModelError,
        ),
    ],
)
def test_a_graph_that_would_leave_its_tensors_is_stopped(nodes, sizes, error):
    with pytest.raises(error) as caught:
        graphkiln.Session(crafted(nodes, sizes))(floats(4), 10**8)
    assert type(caught.value) is error
    assert "malformed" not in str(caught.value) or re.search("limit|no op", str(caught.value))


def test_an_index_with_no_exact_bounds_is_clamped():
    session = graphkiln.Session(crafted([view([N], {"size": 3})], [["*", ROW, ROW, 10**6]]))
    np.testing.assert_array_equal(session(floats(4), 0), floats(4)[[0, 3, 3, 3]])


def mutated(manifest, generator):
    """One value, anywhere in it, replaced by a neighbour, a wrong type or an extreme."""
    manifest, places = copy.deepcopy(manifest), []
    pending = [manifest]
    for holder in pending:
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places += [(holder, key)] * (4 if isinstance(holder[key], int) else key != "source")
            if isinstance(holder[key], dict | list):
                pending.append(holder[key])
    holder, key = generator.choice(places)
    other_holder, other_key = generator.choice(places)
    near = [holder[key] + step for step in (-1, 1, 1, 2, 1000)] if isinstance(holder[key], int) else []
    holder[key] = generator.choice(
        [*near, *near, 0, -1, 2**31, 2**63, None, "é", [], N, copy.deepcopy(other_holder[other_key])]
    )
    return manifest


def run_mutants(first, stop):
    calls = np.load(VERSION_1_CALLS)
    for seed in range(first, stop):
        print(seed, flush=True)
        try:
            session = graphkiln.Session(with_manifest(WHOLE, mutated(manifest_of(WHOLE), random.Random(seed))))
        except graphkiln.ModelError:
            continue
        try:
            session(*(calls[f"small {each['name']}"] for each in manifest_of(WHOLE)["inputs"]))
        except (ValueError, IndexError, MemoryError) as error:
            print(error)


def test_no_mutant_kills_the_process():
    count = int(os.environ.get("GRAPHKILN_MUTANTS", 40))
    script = f"import sys; sys.path += {sys.path}; import test_kiln_format; test_kiln_format.run_mutants(0, {count})"
    finished = subprocess.run([sys.executable, "-c", script], cwd=HERE, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout[-200:] + finished.stderr
