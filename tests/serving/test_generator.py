"""`Generator` against transformers' own `generate`."""

import dataclasses
import functools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from torch.testing import assert_close

import graphkiln
from graphkiln.cli import main
from graphkiln.serving.kiln import reader
from graphkiln.serving.kiln.reader import load_model
from graphkiln.serving.kiln.writer import save_model

SWEEP = pytest.mark.skipif(not os.environ.get("GRAPHKILN_SWEEP"), reason="it runs in `make sweep`")
SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "initializer_range": 0.3,
}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 1}
LATENT = {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 16, "kv_lora_rank": 16}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
SEQ2SEQ = {"vocab_size": 300, "d_model": 16, "decoder_start_token_id": 1, "pad_token_id": 0, "init_std": 0.5}
SEQ2SEQ |= {
    f"{side}_{name}": n
    for side in ("encoder", "decoder")
    for name, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
MODELS = {
    "sliding window": lambda: hf.MistralForCausalLM(hf.MistralConfig(**SIZES, **HEADS, sliding_window=5)),
    "recurrent": lambda: hf.MambaForCausalLM(hf.MambaConfig(**SIZES)),
    "hybrid": lambda: hf.Lfm2ForCausalLM(
        hf.Lfm2Config(**SIZES | {"num_hidden_layers": 2}, **HEADS, layer_types=["conv", "full_attention"])
    ),
    "experts": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, **HEADS, num_local_experts=4)),
    "sparse attention": lambda: hf.DeepseekV32ForCausalLM(
        hf.DeepseekV32Config(**SIZES, **LATENT, index_topk=4, index_n_heads=8, index_head_dim=16)
    ),
    "learned positions": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, n_head=2, bos_token_id=1, eos_token_id=2)),
    "counted positions": lambda: hf.RoFormerForCausalLM(
        hf.RoFormerConfig(**SIZES, num_attention_heads=2, is_decoder=True)
    ),
    "encoder": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**SEQ2SEQ)),
    "relative positions": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=300,
            d_model=16,
            d_kv=8,
            d_ff=24,
            num_layers=1,
            num_heads=2,
            decoder_start_token_id=0,
            initializer_factor=3.0,
        )
    ),
}


@functools.cache
def pair(name="sliding window"):
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    return model, graphkiln.Generator(model, max_length=100)


def prompt(batch=1, length=7, seed=0):
    return torch.randint(3, 300, (batch, length), generator=torch.Generator().manual_seed(seed))


def assert_same_tokens(ids, name="sliding window", **settings):
    expected, actual = (side.generate(ids, **settings) for side in pair(name))
    assert_close(actual, expected, rtol=0, atol=0)
    return actual


@pytest.mark.parametrize(
    "name", [name if name == "sliding window" else pytest.param(name, marks=SWEEP) for name in MODELS]
)
def test_greedy_tokens_of_a_padded_batch(name):
    mask = torch.ones(3, 7, dtype=torch.int64)
    mask[1, :3] = mask[2, :1] = 0
    assert_same_tokens(prompt(3), name, attention_mask=mask, max_new_tokens=8)
    assert_same_tokens(prompt(1, 62), name, max_new_tokens=8)  # The cache grows on the way.
    assert not graphkiln.explain(pair(name)[1]).fallbacks


@pytest.mark.parametrize("name", ["sliding window", "recurrent", "encoder"])
def test_greedy_tokens_after_one_token(name):
    assert_same_tokens(prompt(1, 1), name, max_new_tokens=9)


def test_a_recurrent_model_takes_a_padded_batch_row_by_row():
    mask, (model, generator) = torch.tensor([[1, 1, 1], [0, 0, 1]]), pair("recurrent")
    found = generator.generate(ids := prompt(2, 3), attention_mask=mask, max_new_tokens=5)
    assert found[1, 2:].tolist() == model.generate(ids[1:, 2:], max_new_tokens=5)[0].tolist()
    assert found[0].tolist() == model.generate(ids[:1], max_new_tokens=5)[0].tolist()


def test_stop_tokens_padding_and_least_lengths():
    free = assert_same_tokens(ids := prompt(3), max_new_tokens=12)
    stops = {"eos_token_id": [int(free[0, 8]), int(free[1, 10]), int(free[2, 9])], "pad_token_id": 0}
    assert assert_same_tokens(ids, max_new_tokens=12, **stops).shape[1] <= 11
    assert_same_tokens(ids, max_new_tokens=12, min_new_tokens=6, **stops)
    assert_same_tokens(ids, max_length=10)
    assert_same_tokens(
        ids, max_new_tokens=4, suppress_tokens=free[:, 8].tolist(), begin_suppress_tokens=free[:, 7].tolist()
    )


def test_a_repetition_penalty():
    plain = assert_same_tokens(prompt(), max_new_tokens=40)
    assert not torch.equal(assert_same_tokens(prompt(), max_new_tokens=40, repetition_penalty=1.7), plain)


def test_samples_follow_the_filtered_distribution():
    model, generator = pair()
    filters = {"temperature": 1.5, "top_k": 12, "top_p": 0.9, "min_p": 0.1}
    options = {"do_sample": True, "max_new_tokens": 1, **filters}
    scores = model.generate(prompt(), output_scores=True, return_dict_in_generate=True, **options).scores[0][0]
    torch.manual_seed(0)
    drawn = generator.generate(prompt(), num_return_sequences=2000, **options)[:, -1]
    shares = drawn.bincount(minlength=300) / len(drawn)
    assert torch.equal(shares > 0, scores.isfinite())
    assert_close(shares, scores.softmax(0), rtol=0, atol=0.035)
    torch.manual_seed(0)
    assert torch.equal(generator.generate(prompt(), num_return_sequences=2000, **options)[:, -1], drawn)


def test_a_conversation_goes_on_from_its_cache(monkeypatch):
    model, generator = pair()
    cache, programs, prompts = generator.new_cache(), generator._programs, []
    first = generator.generate(prompt(), max_new_tokens=5, past_key_values=cache)
    run = programs.run
    monkeypatch.setattr(
        programs, "run", lambda *given: prompts.append(given[1] == "prompt" and given[3][0].size) or run(*given)
    )
    for ids in torch.cat([first, prompt(1, 6, seed=1)], 1), torch.cat([first[:, :9], prompt(1, 4, seed=2)], 1):
        assert torch.equal(
            generator.generate(ids, max_new_tokens=5, past_key_values=cache), model.generate(ids, max_new_tokens=5)
        )
    assert list(filter(None, prompts)) == [6, 3]


def test_a_sliding_window_drops_its_older_keys_and_reads_them_again_if_it_must():
    long, cache = assert_same_tokens(prompt(1, 66), max_length=80, eos_token_id=None), pair()[1].new_cache()
    for length, held in (75, 100 - 64), (70, 100 - 64), (66, 100):
        found = pair()[1].generate(long[:, :length], max_length=80, eos_token_id=None, past_key_values=cache)
        assert torch.equal(found, long) and [state.size for state in cache._states] == [8 * held] * 2


def test_a_model_with_no_cache_runs_the_whole_sequence():
    torch.manual_seed(0)
    model = hf.OpenAIGPTLMHeadModel(hf.OpenAIGPTConfig(**SIZES, n_head=2)).eval()
    with pytest.warns(UserWarning, match="it has no cache. Each token runs the whole sequence"):
        generator = graphkiln.Generator(model, max_length=20)
    assert torch.equal(*(side.generate(prompt(1, 2), max_new_tokens=9) for side in (model, generator)))


def test_a_stream_can_be_left_and_its_cache_used_again():
    generator, expected = pair()[1], assert_same_tokens(prompt(), max_new_tokens=9)
    stream = generator.stream(prompt(), max_new_tokens=9, past_key_values=(cache := generator.new_cache()))
    assert [int(next(stream)) for _ in range(3)] == expected[0, 7:10].tolist() and cache.get_seq_length() == 9
    with pytest.raises(graphkiln.InputError, match="Another call is using this cache"):
        generator.generate(prompt(), past_key_values=cache)
    stream.close()
    assert torch.equal(generator.generate(expected[:, :10], max_new_tokens=6, past_key_values=cache), expected)


def test_calls_may_overlap():
    generate = functools.partial(pair()[1].generate, max_new_tokens=30)
    prompts = [prompt(seed=seed).numpy() for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        np.testing.assert_equal(list(pool.map(generate, prompts)), list(map(generate, prompts)))


def test_a_step_stores_only_its_own_rows_of_the_cache():
    pair()[1].generate(prompt(), max_new_tokens=2)
    ops = [kernel.ops for kernel in graphkiln.explain(pair()[1]).kernels]
    assert sum("stored_rows" in fused for fused in ops) >= 2
    assert not any("updated" in fused for fused in ops)  # Attention reads the cache as a plain tensor.


@pytest.mark.parametrize(
    ("ids", "settings", "message"),
    [
        (prompt(1, 100), {}, "100 tokens, but the Generator was made with max_length=100"),
        (prompt(1, 90), {"max_new_tokens": 11}, "asks for 11 more"),
        (prompt(), {"num_beams": 4}, "does not take num_beams=4"),
        (prompt(), {"logits_processor": []}, "does not take logits_processor"),
        (prompt(), {"do_sample": True, "temperature": 0}, "temperature must be above 0"),
        (prompt(), {"attention_mask": torch.ones(1, 3, dtype=torch.int64)}, "attention_mask has shape"),
        (prompt()[0], {}, r"\[batch, length\]"),
        ([[1, 2], [3]], {}, "differ in length"),
    ],
)
def test_bad_arguments_are_refused_by_name(ids, settings, message):
    with pytest.raises(graphkiln.InputError, match=message):
        pair()[1].generate(ids, **settings)


@pytest.mark.parametrize("ids", [[[300]], [[5, -1, 7, 8]]])
def test_a_token_outside_the_vocabulary_raises(ids):
    with pytest.raises(IndexError):
        pair()[1].generate(ids, max_new_tokens=2)


def test_a_saved_generator_needs_no_pytorch(tmp_path):
    expected = assert_same_tokens(prompt(), max_new_tokens=6)
    pair()[1].save(path := tmp_path / "model.kiln")
    script = (
        "import sys; sys.modules['torch'] = None; import graphkiln;"
        f"print(graphkiln.Generator(sys.argv[1]).generate({prompt().tolist()}, max_new_tokens=6).tolist())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True).strip() == str(expected.tolist())


def test_a_warm_generator_holds_bfloat16_without_importing_its_numpy_type(tmp_path):
    (narrow := graphkiln.Generator(pair()[0], 100, "bfloat16")).save(path := tmp_path / "model.kiln")
    expected = narrow.generate(prompt(), max_new_tokens=70).tolist()
    script = (
        "import sys, graphkiln;"
        f"print(graphkiln.Generator(sys.argv[1]).generate({prompt().tolist()}, max_new_tokens=70).tolist());"
        "print('ml_dtypes' in sys.modules)"
    )
    cold, warm = (subprocess.check_output([sys.executable, "-c", script, path], text=True) for _ in range(2))
    assert [cold.splitlines()[0], *warm.splitlines()] == [str(expected), str(expected), "False"]


def test_a_warm_cache_spares_reading_and_building_graphs(tmp_path, monkeypatch):
    expected = assert_same_tokens(prompt(), max_new_tokens=6)
    pair()[1].save(path := tmp_path / "model.kiln")
    graphkiln.Generator(path).generate(prompt(), max_new_tokens=1)
    with monkeypatch.context() as patch:
        patch.setattr(reader, "described_model", None)
        assert torch.equal((warm := graphkiln.Generator(path)).generate(prompt(), max_new_tokens=6), expected)
    settings = {"max_new_tokens": 40, "repetition_penalty": 1.7}  # A new program shares the restored weights.
    assert torch.equal(warm.generate(prompt(), **settings), pair()[0].generate(prompt(), **settings))


@pytest.mark.parametrize(
    "change", [{"length_axes": [2]}, {"length_axes": [2] * 9}, {"sources": 1}, {"name": 3}, {"x": 0}]
)
def test_a_file_whose_layout_does_not_fit_its_graphs_is_refused(change, tmp_path):
    pair()[1].save(path := tmp_path / "model.kiln")
    model = load_model(path)
    model.interface.metadata.update(
        {k: json.dumps(json.loads(x) | change) for k, x in model.interface.metadata.items()}
    )
    save_model(dataclasses.replace(model, fallbacks=tuple), path, "a test")
    with pytest.raises(graphkiln.ModelError):
        graphkiln.Generator(path)


@pytest.mark.parametrize("precision", ["int8", *(pytest.param(name, marks=SWEEP) for name in ("bfloat16", "int4"))])
def test_narrow_weights_choose_a_likely_token(precision):
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES | {"hidden_size": 64, "initializer_range": 0.1}, **HEADS)).eval()
    tokens = graphkiln.Generator(model, 40, precision).generate(prompt(1, 1), max_new_tokens=20, min_new_tokens=20)
    logits = model(tokens).logits[0, :-1]
    regrets = logits.amax(1) - logits.gather(1, tokens[0, 1:, None])[:, 0]
    assert regrets.mean() < {"int4": 0.3}.get(precision, 0.02) * logits.std()


@pytest.mark.parametrize("is_saved", [True, pytest.param(False, marks=SWEEP)])
def test_the_command_applies_the_chat_template(is_saved, tmp_path, capsys):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(300)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, chat_template="w9 {{ messages[0].content }} w8")
    for part in tokenizer, pair()[0]:
        part.save_pretrained(tmp_path)
    pair()[1].save(file := tmp_path / "model.kiln")
    model = [str(file), "--tokenizer", str(tmp_path)] if is_saved else [str(tmp_path)]
    main(["generate", *model, "w5 w6 w7", "--max-new-tokens", "4"])
    expected = pair()[0].generate(torch.tensor([[9, 5, 6, 7, 8]]), max_new_tokens=4)[0, 5:]
    assert capsys.readouterr().out.split() == [f"w{n}" for n in expected]
