"""Fine-tunes a pretrained MiniLM to tell praise from complaint. Each step is one compiled program."""

import itertools
import random

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import graphkiln

NAME = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = "film", "soup", "hotel room", "new keyboard"
OPINIONS = ("dreadful", "a waste of money", "dull and slow"), ("wonderful", "worth every penny", "a real delight")

torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
step = graphkiln.train_step(lambda **batch: model(**batch).loss, optimizer, clip_grad_norm=1.0, strict=True)

reviews = [
    (f"The {thing} was {opinion}.", label)
    for thing, label in itertools.product(THINGS, (0, 1))
    for opinion in OPINIONS[label]
]
shuffler = random.Random(0)
for number in range(15):
    texts, labels = zip(*shuffler.sample(reviews, 8), strict=True)
    batch = tokenizer(texts, padding="max_length", max_length=12, return_tensors="pt")
    loss = step(**batch, labels=torch.tensor(labels))
    print(f"step {number}: loss {loss:.3f}")

unseen = ["The concert was awful.", "The bicycle was excellent."]
with torch.no_grad():
    verdicts = model.eval()(**tokenizer(unseen, padding=True, return_tensors="pt")).logits.argmax(1).tolist()
print(*(f"{text} {('complaint', 'praise')[verdict]}" for text, verdict in zip(unseen, verdicts, strict=True)), sep="\n")
assert verdicts == [0, 1]
