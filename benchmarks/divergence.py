"""What the accuracy benchmark and its peer share: the model, the rows and the measure."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from benchmarks.workloads import DEVICE
from quantcal_worker.common.packing import spans

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = 8
ROWS_OF_AN_ARTICLE, SHORTEST_ROW = 6, 17


@dataclass(frozen=True)
class Subject:
    """The model to measure, and the rows to measure it on."""

    articles: str
    model: str
    tokens: int

    @staticmethod
    def add_arguments(parser):
        parser.add_argument("articles")
        parser.add_argument("--model", default=MODEL, help="a Hub repository or a folder")
        parser.add_argument("--tokens", type=int, default=512, help="of each article")

    @classmethod
    def of(cls, options):
        return cls(options.articles, options.model, options.tokens)

    @property
    def arguments(self):
        return [self.articles, f"--model={self.model}", f"--tokens={self.tokens}"]

    def tokenizer(self):
        return transformers.AutoTokenizer.from_pretrained(self.model)

    def article_starts(self, tokens):
        texts = [json.loads(line)["text"] for line in Path(self.articles).read_text().splitlines()]
        return self.tokenizer()(texts, truncation=True, max_length=tokens)["input_ids"]

    def split_rows(self):
        """Returns the rows to calibrate on, and the starts of the last few articles to measure on.

        The first are the starts of the other articles, and the second pieces of a few of them.
        """
        rows = self.article_starts(2 * self.tokens)
        starts = [ids[: self.tokens] for ids in rows]
        seconds = [ids[self.tokens :] for ids in rows[:-HELD_OUT] if len(ids) == 2 * self.tokens]
        return starts[:-HELD_OUT] + seconds[:HELD_OUT], starts[-HELD_OUT:]

    def many_rows(self):
        """Returns about four times as many rows to calibrate on, from the same articles."""
        articles = self.article_starts(ROWS_OF_AN_ARTICLE * self.tokens)[:-HELD_OUT]
        pieces = (
            ids[at.start : at.stop] for ids in articles for at in spans(len(ids), self.tokens)
        )
        return [ids for ids in pieces if len(ids) >= SHORTEST_ROW]

    def source_model(self):
        loader = transformers.AutoModelForCausalLM
        return loader.from_pretrained(self.model, dtype=torch.float32).to(DEVICE).eval()


@torch.no_grad()
def log_probabilities(model, rows):
    logits = (model(torch.tensor([ids], device=DEVICE)).logits[0, :-1].cpu() for ids in rows)
    return torch.cat([each.log_softmax(-1) for each in logits])


def mean_kl(exact, served):
    """Over the whole vocabulary, at every position."""
    return float((exact.exp() * (exact - served)).sum(-1).mean())


def perplexity(log_probabilities, rows):
    actual = torch.tensor([token for ids in rows for token in ids[1:]])
    return float(torch.nn.functional.nll_loss(log_probabilities, actual).exp())
