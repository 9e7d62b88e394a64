"""All that reads the workdirs and checkpoints of earlier releases. docs/development.md lists their versions."""

from collections.abc import Callable, Collection
from dataclasses import replace

from oddgrid.envs import TaskData
from oddgrid.io import terminal
from oddgrid.io.files import Json

CEILING = "warmup.max_accuracy"  # Up to version 2, the warm-up took back steps that passed this accuracy.

_PRESETS_SINCE = 2  # A workdir of an earlier version may have begun under any other definition of its preset.
_REDEFINED = (("zoom", "smolvlm"), ("vqa", "smolvlm"))  # The tasks and presets for which that holds of version 2 too.
# Keys that tasks have gained. A run at these values is the same with or without them.
_IMPLIED: dict[str, Json] = {
    "oddgrid": {"task.sigma": 0.25, "task.beta": 0.3, "task.format_weight": 0.2},
    "vqa": {"task.hint": ""},
    "zoom": {
        **{"task.objects": "", "task.tiles": 4096, "task.hint": "auto", "task.sweep.tile": 1024},
        **{"task.sweep.tile_answer": "boxes", "task.sweep.object_size": "", "task.sweep.resolution": ""},
    },
}


def pop_ceiling(config: Json) -> float | None:
    """Takes `CEILING` out of a config."""
    return config.get("warmup", {}).pop("max_accuracy", None)


def without_implied(keys: Json) -> Json:
    implied = _IMPLIED.get(keys["task.name"], {}).items()
    return {key: value for key, value in keys.items() if (key, value) not in implied}


def has_preset_changed(version: int, stored: Json, conflicts: Collection[str], *, is_surely_meant: bool) -> bool:
    """Whether a later definition of its preset explains the keys in which a stored run differs from its command."""
    if version <= 2 and set(conflicts) == {"task.test_prompt"}:
        return stored["task"]["test_prompt"] == "long"
    is_redefined = (stored["task"]["name"], stored["preset"]) in _REDEFINED
    return is_surely_meant and (version < _PRESETS_SINCE or (version == 2 and is_redefined))


def is_final(notes: Json, is_main: bool, first_steps: int) -> bool:
    """Whether a checkpoint was saved after the last row. Version 1 does not say."""
    return notes.get("final", is_main and notes["step"] > first_steps)


def split_as_begun(data: TaskData, stored_fingerprint: str | None, fingerprint: Callable[[TaskData], str]) -> TaskData:
    """A run that began before hold-outs went by pixels keeps its split."""
    if not data.as_first_split or stored_fingerprint in (None, fingerprint(data)):
        return data
    if fingerprint(first := data.as_first_split()) != stored_fingerprint:
        return data
    terminal.warn("This run keeps the split that it began with, which may have copies of an image on both sides.")
    return replace(first, contents=data.contents)
