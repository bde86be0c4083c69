"""`Session` as a stand-in for ONNX Runtime's, and under threads, pickling and forks."""

import copy
import gc
import multiprocessing
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from onnx_models import assert_same, floats, model_of, reopened, session_of

import graphkiln

TABLE, WEIGHT = floats(50, 96), floats(96, 200) / 10
MODEL = model_of(
    """(int64[batch, length] ids, float[batch, 200] bias) => (float[batch, 200] scores, float[batch, 96] pooled) {
        rows = Gather(table, ids)
        pooled = ReduceMean<keepdims = 0>(rows, axes)
        scores = Gemm(pooled, weight, bias)
    }""",
    table=TABLE,
    weight=WEIGHT,
    axes=[1],
)
MODEL.metadata_props.add(key="language", value="fr")


def feed_of(batch, length=5):
    return {"ids": np.random.default_rng(batch).integers(0, 50, (batch, length)), "bias": floats(batch, 200)}


def expected(ids, bias):
    return TABLE[ids].mean(1) @ WEIGHT + bias, TABLE[ids].mean(1)


@pytest.fixture(scope="module", params=["onnx", "kiln"])
def session(request, tmp_path_factory):
    session = graphkiln.Session(MODEL.SerializeToString(), providers=["CPUExecutionProvider"])
    return session if request.param == "onnx" else reopened(session, tmp_path_factory.mktemp("saved"))


def test_the_interface(session):
    described = [(each.name, each.type, each.shape) for each in (*session.get_inputs(), *session.get_outputs())]
    assert described == [
        ("ids", "tensor(int64)", ["batch", "length"]),
        ("bias", "tensor(float)", ["batch", 200]),
        ("scores", "tensor(float)", ["batch", 200]),
        ("pooled", "tensor(float)", ["batch", 96]),
    ]
    assert session.get_modelmeta().custom_metadata_map == {"language": "fr"}
    session.get_inputs()[1].shape[1] = 7
    feed = feed_of(3)
    scores, pooled = expected(**feed)
    assert_same(session.run(None, feed), [scores, pooled])
    assert_same(session.run(["pooled", "scores"], dict(reversed(feed.items()))), [pooled, scores])
    assert_same(session(feed["ids"], bias=feed["bias"]), [scores, pooled])


def test_any_layout_and_kind_of_input(session):
    ids, bias = feed_of(4).values()
    unaligned = np.frombuffer(b"." + bias.tobytes(), "f", offset=1).reshape(bias.shape)
    for given in [
        (np.asfortranarray(ids), bias.astype(">f4")),
        (np.repeat(ids, 2, 1)[:, ::2], unaligned),
        (ids.tolist(), bias.tolist()),
    ]:
        assert_same(session(*given), expected(ids, bias))
    results = session(torch.tensor(ids.T.copy()).T, torch.tensor(bias, requires_grad=True))
    assert [type(each) for each in results] == [torch.Tensor] * 2
    assert_same([each.numpy() for each in results], expected(ids, bias))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"idz": 1}, r"no input 'idz'. The model takes 'ids': int64\[batch, length\], 'bias'"),
        ({"bias": ...}, "Input 'bias' is missing"),
        ({"bias": np.zeros((2, 200))}, r"Input 'bias' has dtype float64, but the model expects float32\[batch, 200\]"),
        ({"ids": np.zeros(2, "i8")}, r"Input 'ids' has shape \[2\], of rank 1, but .* int64\[batch, length\]"),
        ({"bias": floats(2, 199)}, r"Input 'bias' has shape \[2, 199\], but the model expects float32\[batch, 200\]"),
        ({"bias": floats(3, 200)}, r"Input 'bias' has size 3 on axis 0 \(batch\), .* expects 2, to match input 'ids'"),
        ({"ids": [[0.5], [1]]}, "Input 'ids' has dtype float64"),
        ({"ids": [[1, 2], [3]]}, "Input 'ids' is not an array"),
        ({"ids": None}, "Input 'ids' is missing"),
    ],
)
def test_a_wrong_input_is_named_with_what_was_expected(session, change, message):
    session.run(None, feed_of(2))
    with pytest.raises(graphkiln.InputError, match=message):
        session.run(None, {name: each for name, each in (feed_of(2) | change).items() if each is not ...})


def test_wrong_calls(session):
    feed = feed_of(2)
    for call, message in [
        (lambda: session.run(["score"], feed), r"\['score'\].*\['scores', 'pooled'\]"),
        (lambda: session.run("scores", feed), "not a list"),
        (lambda: session.run(None, list(feed.values())), "must be a dict"),
        (lambda: session(1, 2, 3), "has 3 inputs"),
        (lambda: session(feed["ids"], **feed), "'ids' is given twice"),
    ]:
        with pytest.raises(graphkiln.InputError, match=message):
            call()


def test_what_cannot_be_opened(tmp_path):
    for given, error in [(tmp_path / "gone.onnx", FileNotFoundError), (tmp_path, OSError), (3, TypeError)]:
        with pytest.raises(error):
            graphkiln.Session(given)


def test_results_belong_to_the_caller():
    session = session_of(
        "(float[3] x, float[2] unused) => (float[3] x, float[3] y, float[3] y, float[3] w) { y = Neg(x) }", w=floats(3)
    )
    for _ in range(3):
        results = session(x := floats(3, seed=1), floats(2))
        assert_same(results, [x, -x, -x, floats(3)])
        for number, each in enumerate(results):
            each[:] = number
        assert [each[0] for each in results] == [0, 1, 2, 3]
        assert_same([x], [floats(3, seed=1)])


def test_repeated_calls_keep_every_promise(session):
    """After a few calls with one set of shapes, a small model takes a shortcut."""
    kept = [session.run(None, feed_of(2) | {"bias": floats(2, 200, seed=seed)}) for seed in range(9)]
    ids, bias = feed_of(2).values()
    for _ in range(2):
        with pytest.raises(IndexError):
            session(ids + 50, bias)
        assert_same(session(np.asfortranarray(ids), bias[::-1]), expected(ids, bias[::-1]))
    for wrong in ({"ids": ids}, {"ids": ids, "bais": bias}, {"ids": ids.astype("f"), "bias": bias}):
        with pytest.raises(graphkiln.InputError):
            session.run(None, wrong)
    with ThreadPoolExecutor(4) as pool:
        kept += pool.map(lambda seed: session(ids, floats(2, 200, seed=seed)), range(9, 400))
    assert session._by_position((ids, bias))
    for seed, results in enumerate(kept):
        assert_same(results, expected(ids, floats(2, 200, seed=seed)))


@pytest.mark.parametrize("batch", [1, 25])
def test_the_shortcut_on_one_thread_and_on_several(session, batch):
    first, *later = (session.run(None, feed_of(batch)) for _ in range(8))
    assert session._by_name(feed_of(batch))
    for results in later:
        np.testing.assert_equal(results, first)


def test_many_threads_at_once(session):
    def call(batch):
        assert_same(session.run(None, feed_of(batch)), expected(**feed_of(batch)))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(call, [1, 70, 2, 1, 33, 1] * 40))


def test_asynchronous_runs_keep_order_and_deliver_errors(session):
    feeds, order, last = [feed_of(300), feed_of(1) | {"ids": [[50]]}, {}, feed_of(1)], [], threading.Event()
    futures = [session.run_async(None, each) for each in feeds]
    feeds[3]["bias"][:] = 0
    for number, future in enumerate(futures):
        future.add_done_callback(lambda _, number=number: order.append([each.done() for each in futures[:number]]))
    futures[-1].add_done_callback(lambda _: last.set())
    assert last.wait(60) and isinstance(futures[0], Future)
    assert all(map(all, order))
    assert [type(each.exception()) for each in futures[1:3]] == [IndexError, graphkiln.InputError]
    assert_same(futures[0].result(), expected(**feed_of(300)))
    assert_same(futures[3].result(), expected(**feed_of(1)))


def test_pickling_and_copying(session):
    session.run_async(None, feed_of(2)).result()
    for twin in (pickle.loads(pickle.dumps(session)), copy.deepcopy(session)):
        assert_same(twin.run_async(None, feed_of(6)).result(), expected(**feed_of(6)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork(session):
    def child():
        assert_same(session.run(None, feed_of(300)), expected(**feed_of(300)))
        assert_same(session.run_async(None, feed_of(1)).result(30), expected(**feed_of(1)))

    child()
    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


def test_a_dropped_session_is_freed():
    session = graphkiln.Session(MODEL.SerializeToString())
    session.run_async(None, feed_of(1)).result()
    session._queue.shutdown()
    reference = weakref.ref(session)
    del session
    gc.collect()
    assert reference() is None


def test_explain(session):
    session.run(None, feed_of(64))
    large = graphkiln.explain(session)
    with graphkiln.profile():
        session.run(None, feed_of(3))
    small = graphkiln.explain(session)
    assert [sum(each.flops for each in report.kernels) for report in (large, small)] == [
        2 * n * 96 * 200 for n in (64, 3)
    ]
    assert small.profile and not small.fallbacks and small.lower_bound_bytes <= small.arena_bytes
    assert "Gemm 'scores'" in {source for each in small.kernels for source in each.sources}


@pytest.mark.parametrize(("name", "missing"), [("model.onnx", ["torch"]), ("model.kiln", ["torch", "onnx"])])
def test_without_torch_or_a_compiler(name, missing, tmp_path, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(MODEL.SerializeToString())
    graphkiln.Session(tmp_path / "model.onnx").save(tmp_path / "model.kiln")
    monkeypatch.setenv("PATH", "")
    script = f"""
import sys
sys.modules.update(dict.fromkeys({missing}))
import graphkiln
session = graphkiln.Session(sys.argv[1])
print(session([[7]], [[0] * 200])[1][0, 0], len(graphkiln.explain(session).kernels) > 0)
"""
    finished = subprocess.run([sys.executable, "-c", script, tmp_path / name], capture_output=True, text=True)
    assert finished.stdout == f"{TABLE[7, 0]!s} True\n", finished.stderr
