"""Ranks sentences by meaning, with an ONNX model and no PyTorch."""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import graphkiln

NAME = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "Knead the dough, and let it rise for an hour.",
    "The night train leaves from the second platform.",
    "Water tomato plants early in the morning.",
]

tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
tokenizer.enable_padding()
session = graphkiln.Session(hf_hub_download(NAME, "onnx/model.onnx"))


def embed(texts: list[str]) -> np.ndarray:
    encodings = tokenizer.encode_batch(texts)
    ids, mask = np.array([each.ids for each in encodings]), np.array([each.attention_mask for each in encodings])
    (tokens,) = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    pooled = (tokens * mask[..., None]).sum(1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


similarities = embed(SENTENCES) @ embed(["How do I bake bread?"])[0]
for similarity, sentence in sorted(zip(similarities, SENTENCES, strict=True), reverse=True):
    print(f"{similarity:6.3f}  {sentence}")
assert similarities.argmax() == 0
