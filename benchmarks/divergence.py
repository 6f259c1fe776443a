"""What the accuracy benchmark and its peer share: the model, the rows and the measure."""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 512
HELD_OUT = 8


def split_rows(path):
    """The first tokens of each article: those to calibrate on, and the last few to measure on."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = [json.loads(line)["text"] for line in Path(path).read_text().splitlines()]
    rows = tokenizer(texts, truncation=True, max_length=TOKENS)["input_ids"]
    return rows[:-HELD_OUT], rows[-HELD_OUT:]


def source_model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


@torch.no_grad()
def log_probabilities(model, rows):
    logits = (model(torch.tensor([ids])).logits[0, :-1].cpu() for ids in rows)
    return torch.cat([each.log_softmax(-1) for each in logits])


def mean_kl(exact, served):
    """Over the whole vocabulary, at every position."""
    return float((exact.exp() * (exact - served)).sum(-1).mean())


def perplexity(log_probabilities, rows):
    actual = torch.tensor([token for ids in rows for token in ids[1:]])
    return float(torch.nn.functional.nll_loss(log_probabilities, actual).exp())
