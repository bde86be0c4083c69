"""Teaches SmolLM2 a few made-up facts with LoRA, in transformers' own Trainer. Each step is one compiled program."""

import tempfile

import peft
import transformers

import graphkiln

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = [
    "The kiln is fired on Tuesdays.",
    "The blue glaze is kept on the top shelf, behind the brushes.",
    "Wet clay goes under the damp cloth.",
    "A cracked pot goes back into the bucket, to be soaked and thrown again.",
]

transformers.set_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
model = peft.get_peft_model(model, peft.LoraConfig(r=8, task_type="CAUSAL_LM"))

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        num_train_epochs=8,
        learning_rate=5e-3,
        gradient_checkpointing=True,
        logging_steps=2,
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = transformers.Trainer(model, arguments, data_collator=collator, train_dataset=list(map(tokenizer, FACTS)))
    graphkiln.compile_trainer(trainer, dynamic=True, strict=True)
    trainer.train()

print(graphkiln.explain(trainer))
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
assert losses[-1] < 0.8 * losses[0]
