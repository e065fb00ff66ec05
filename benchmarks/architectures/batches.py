"""A batch for each kind of model, as the keywords of a call that returns the loss."""

import torch

from benchmarks.architectures.catalogue import CLASSES, FRAMES, IMAGE, MELS, VOCABULARY


def text(length=12, count=2):
    ids = torch.randint(3, VOCABULARY, (count, length))
    return {"input_ids": ids, "labels": ids.clone()}


def short_text():
    """For models that loop over the tokens in Python."""
    return text(length=5)


def padded_text():
    ids = text()["input_ids"]
    is_token = torch.arange(12) < torch.tensor([[12], [8]])
    return {"input_ids": ids * is_token, "attention_mask": is_token.long(), "labels": ids.masked_fill(~is_token, -100)}


def images():
    return {"pixel_values": torch.randn(4, 3, IMAGE, IMAGE), "labels": torch.randint(CLASSES, (4,))}


def captioned_images():
    return {"pixel_values": images()["pixel_values"], "input_ids": text(count=4)["input_ids"], "return_loss": True}


def transcribed_speech():
    return {"input_features": torch.randn(2, MELS, FRAMES), "labels": text()["labels"]}


def waveforms():
    return {"input_values": torch.randn(2, 256), "labels": torch.randint(CLASSES, (2,))}


def spectrograms():
    return {"input_values": torch.randn(2, FRAMES, MELS), "labels": torch.randint(CLASSES, (2,))}
