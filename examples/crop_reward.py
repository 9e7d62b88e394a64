"""A reward in TRL's form, which oddgrid calls unchanged: half for naming one class alone, and half if it is right."""

from typing import Any

CLASSES = ("car", "truck", "boat", "pier")


def names_the_class(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    said = [completion[0]["content"].strip(" .\n").lower() for completion in completions]
    return [0.5 * (word in CLASSES) + 0.5 * (word == truth) for word, truth in zip(said, answer, strict=True)]
