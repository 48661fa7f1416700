"""A Hugging Face BERT fine-tunes under ORTModule, and tracks PyTorch."""

import copy
import os

import torch
from harness import bert, toy
from harness.proof import ort_runs
from onnxruntime.training.ortmodule import ORTModule
from transformers import BertForSequenceClassification

ACCURACY = 0.9
STEPS = 30
ROWS = 8
LENGTH = 12
PRETRAINED = os.environ.get("BERT_MODEL")
LEARNING_RATE = 2e-5 if PRETRAINED else 1e-3


def classifier():
    torch.manual_seed(0)
    if PRETRAINED:
        return BertForSequenceClassification.from_pretrained(PRETRAINED, num_labels=2, **bert.COMPARABLE)
    return BertForSequenceClassification(bert.config("small"))


def sentences(model, rows, seed):
    """Padded sentences of two classes, each class with a few words of its own."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(rows) % 2
    first = model.config.vocab_size // 2  # a pretrained vocabulary starts with tokens that it never learnt
    words = first + 4 * labels[:, None] + torch.randint(4, (rows, LENGTH), generator=generator)
    present = torch.arange(LENGTH) < torch.randint(LENGTH // 2, LENGTH + 1, (rows, 1), generator=generator)
    batch = {"input_ids": words * present, "attention_mask": present.long(), "labels": labels}
    return {name: tensor.to(model.device) for name, tensor in batch.items()}


def fine_tune(model, data, unseen):
    """Return the losses, and then the accuracy on unseen sentences."""
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, eps=1e-6)
    losses = [bert.step(model, optimizer, batch) for batch in data]
    model.eval()
    with torch.no_grad():
        answers = model(unseen["input_ids"], unseen["attention_mask"]).logits.argmax(1)
    return losses, (answers == unseen["labels"]).float().mean().item()


@bert.without_deprecations
def test_fine_tuning_tracks_pytorch(device):
    reference = classifier().to(device).train()
    data = [sentences(reference, ROWS, seed) for seed in range(STEPS)]
    unseen = sentences(reference, 64, STEPS)

    with ort_runs(STEPS, evaluations=1):
        losses, accuracy = fine_tune(ORTModule(copy.deepcopy(reference)), data, unseen)

    expected_losses, _ = fine_tune(reference, data, unseen)
    toy.assert_close(losses, expected_losses, atol=5e-3)
    assert accuracy >= ACCURACY
