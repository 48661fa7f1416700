"""Hugging Face's BERT with random weights, and made-up sentences that it can learn from."""

import os

import pytest
import torch
from transformers import BertConfig, BertForMaskedLM

# ORT and PyTorch draw different dropout masks, so their losses compare only without dropout.
COMPARABLE = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "attn_implementation": "eager"}
# Layers, width, vocabulary, and tokens in a sentence.
SIZES = {"small": (2, 64, 256, 32), "base": (12, 768, 30522, 128), "large": (24, 1024, 30522, 128)}
MASK, FIRST_WORD, WORDS = 103, 128, 64

# ORTModule reads every attribute of the model that it wraps, deprecated ones too.
without_deprecations = pytest.mark.filterwarnings("ignore::FutureWarning:transformers")


def config(size):
    if size not in SIZES:
        raise ValueError(f"the var bert_size is {size!r}, and must be one of {', '.join(SIZES)}")
    layers, width, vocabulary, length = SIZES[size]
    return BertConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=max(2, width // 64),
        intermediate_size=4 * width,
        max_position_embeddings=length,
        **COMPARABLE,
    )


def step(model, optimizer, batch):
    """Train on one batch and return the loss, which waits for the device to finish."""
    optimizer.zero_grad()
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    return loss.item()


class Pretraining:
    """Masked-language modelling, at the size in BERT_SIZE. Every instance starts from the same weights."""

    def __init__(self, device, wrap=None, learning_rate=1e-4):
        torch.manual_seed(0)
        model = BertForMaskedLM(config(os.environ["BERT_SIZE"])).to(device).train()
        self.device = device
        self.length = model.config.max_position_embeddings
        self.model = wrap(model) if wrap else model
        self.optimizer = torch.optim.AdamW(model.parameters(), learning_rate, eps=1e-6)

    def batches(self, steps, rows):
        """Each sentence counts upwards from some word, and has about one word in seven masked."""
        generator = torch.Generator().manual_seed(1)
        for _ in range(steps):
            starts = torch.randint(WORDS, (rows, 1), generator=generator)
            words = FIRST_WORD + (starts + torch.arange(self.length)) % WORDS
            hidden = torch.randint(7, (rows, 1), generator=generator) == torch.arange(self.length) % 7
            batch = {
                "input_ids": words.masked_fill(hidden, MASK),
                "attention_mask": torch.ones_like(words),
                "labels": words.masked_fill(~hidden, -100),
            }
            yield {name: tensor.to(self.device) for name, tensor in batch.items()}

    def step(self, batch):
        return step(self.model, self.optimizer, batch)

    def train(self, steps, rows):
        return [self.step(batch) for batch in self.batches(steps, rows)]
