"""TRL, sentence-transformers and optimizers from other packages. `make test-trainers` installs them."""

from functools import partial

import pytest
import torch
from trainer_runs import IN_SWEEP, assert_same_runs, language_model, sentences, train
from twins import Twins, batch

import graphkiln

pytestmark = IN_SWEEP
WORDS = ["[PAD]", "[EOS]", "[UNK]", *(f"w{number}" for number in range(37))]
SETTINGS = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
SETTINGS |= {"logging_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-4, "disable_tqdm": True, "use_cpu": True}


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: n for n, x in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", eos_token="[EOS]")


def dataset(*columns):
    datasets = pytest.importorskip("datasets")
    texts = [" " + " ".join(WORDS[token] for token in example["input_ids"]) for example in sentences(20 * len(columns))]
    return datasets.Dataset.from_dict({name: texts[n :: len(columns)] for n, name in enumerate(columns)})


def assert_compiles_whole(make):
    compiled = train(graphkiln.compile_trainer(make(), dynamic=True))
    assert_same_runs(compiled, train(make()))
    assert len(graphkiln.explain(compiled).recompiles) <= 3, graphkiln.explain(compiled).recompiles


def trl_trainer(folder, kind, **settings):
    trl, peft = pytest.importorskip("trl"), pytest.importorskip("peft")
    torch.manual_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        language_model(),
        args=getattr(trl, f"{kind}Config")(str(folder), bf16=False, **SETTINGS, **settings),
        train_dataset=dataset("text") if kind == "SFT" else dataset("prompt", "chosen", "rejected"),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False),
    )


@pytest.mark.parametrize(("kind", "settings"), [("SFT", {}), ("DPO", {"precompute_ref_log_probs": True})])
def test_trl_with_lora(tmp_path, kind, settings):
    assert_compiles_whole(partial(trl_trainer, tmp_path, kind, **settings))


def test_dpo_with_a_reference_pass_runs_in_pieces(tmp_path):
    make = partial(trl_trainer, tmp_path, "DPO", max_steps=2)
    with pytest.warns(UserWarning, match="cannot make one") as caught:
        (compiled := graphkiln.compile_trainer(make())).train()
    assert sum("cannot make one" in str(warning.message) for warning in caught) == 1
    assert_same_runs(compiled, train(make()), fallbacks=len(graphkiln.explain(compiled).fallbacks))


def test_sentence_transformers(tmp_path):
    import transformers

    package = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.BertConfig(vocab_size=40, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    for part in (transformers.BertModel(config), tokenizer()):
        part.save_pretrained(tmp_path / "model")

    def make():
        model = package.SentenceTransformer(str(tmp_path / "model"), device="cpu")
        arguments = package.SentenceTransformerTrainingArguments(str(tmp_path), **SETTINGS)
        loss = MultipleNegativesRankingLoss(model)
        return package.SentenceTransformerTrainer(model, arguments, dataset("anchor", "positive"), loss=loss)

    assert_compiles_whole(make)


@pytest.mark.parametrize(
    ("package", "name"),
    [
        ("lion_pytorch", "Lion"),
        ("schedulefree", "AdamWScheduleFree"),
        ("schedulefree", "SGDScheduleFree"),
        ("schedulefree", "RAdamScheduleFree"),
    ],
)
def test_an_optimizer_is_one_program(package, name):
    kind = getattr(pytest.importorskip(package), name)
    twins = Twins(optimizer=lambda parameters: kind(parameters, lr=0.01, weight_decay=0.1))
    for step in range(20):
        for optimizer in twins.optimizers:
            optimizer.param_groups[0]["lr"] = 0.001 * step
            for mode in ("eval", "train") if package == "schedulefree" and step % 5 == 0 else ():
                getattr(optimizer, mode)()
        twins.check(*batch())
    assert twins.optimizer.state_dict()["param_groups"] == twins.eager_optimizer.state_dict()["param_groups"]
    assert twins.report.compilations <= 4
