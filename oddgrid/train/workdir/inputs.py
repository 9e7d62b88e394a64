"""Digests of what a run is made from beyond its config: the model, the data and the user's code.

A run goes on only with the inputs that it began with, unless the user accepts the changes.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from oddgrid.distributed.checkpoints import Checkpoints
from oddgrid.envs.examples import Example, TaskData
from oddgrid.io import files, terminal
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.journal import read_journal
from oddgrid.io.paths import digest
from oddgrid.train.workdir.folder import FORMAT_VERSION, Workdir
from oddgrid.vlm.messages import transcript

_NAMED = 3  # Changes, in a message.


@dataclass(frozen=True)
class Digests:
    model: dict[str, str]  # By file.
    contents: dict[str, str]  # By what a message calls them.
    images: dict[str, Sequence[str]]  # By example.

    @classmethod
    def of(cls, model: dict[str, str], code: dict[str, str], data: TaskData) -> "Digests":
        examples = {"training": data.train, "validation": data.validation}
        texts = [
            (one.id, transcript(one.prompt), one.target, one.difficulty) for one in [*data.train, *data.validation]
        ]
        images: dict[str, Sequence[str]] = {
            f"{split} example {one.id!r}": list(one.image_digests)
            for split, own in examples.items()
            for one in own
            if one.image_digests
        }
        return cls(
            model,
            {"the data": digest([[*text[:3], float(text[3])] for text in texts]), **code, **data.contents},
            images,
        )


def data_fingerprint(data: TaskData) -> str:
    shown = [(one.id, transcript(one.prompt), one.target, one.image_sizes) for one in [*data.train, *data.validation]]
    return digest([data.identity, shown])


def note_unreadable(workdir: Workdir, example: Example) -> None:
    """The run cannot have learned from this example's images, so they may be mended before it goes on."""
    for mark in example.image_digests:
        files.write_atomically(workdir.unreadable / mark, example.id)


def admit_inputs(workdir: Workdir, fingerprints: Json, digests: Digests, *, accept_changes: bool) -> None:
    """Stores the inputs of a run that `Workdir.begin` has begun. `fingerprints` are those of its config.json."""
    numbers = Checkpoints(workdir.checkpoints).numbers()
    if numbers or workdir.holds_export():  # Or else it starts again from its first step.
        # A workdir of version 1 or 2 has only the fingerprints.
        stored = _stored(workdir) or digests
        workdir.require_model(fingerprints["model"], is_same=stored.model == digests.model)
        changes = [
            name
            for name in stored.contents | digests.contents
            if stored.contents.get(name) != digests.contents.get(name)
        ]
        unreadable, mended = set(files.visible_names(workdir.unreadable)), list[str]()
        for example in filter(digests.images.__contains__, stored.images):
            if gone := set(stored.images[example]) - set(digests.images[example]):
                (mended if gone <= unreadable else changes).append(f"the image of {example}")
        if not (changes or mended) and workdir.inputs()["data"] != fingerprints["data"]:
            changes = ["the data"]
        require(
            accept_changes or not changes,
            f"Since the run in {workdir.root} began, {_listed(changes)} changed. Choose another --workdir, or add "
            "--accept_changes to go on with them, which the run then records.",
        )
        if changes or mended:
            last = read_journal(workdir.metrics)[: max(numbers, default=0)][-1:]
            terminal.say(f"The run goes on although {_listed(changes + mended)} changed, and config.json says so.")
            after = {key: row[key] for row in last for key in ("stage", "step")}
            workdir.record_changes({"after": after, "changed": changes + mended})
    workdir.replace_inputs(fingerprints)
    files.write_json(workdir.digests, {"format_version": FORMAT_VERSION, **asdict(digests)})


def _stored(workdir: Workdir) -> Digests | None:
    if not workdir.digests.exists():
        return None
    stored = files.read_object(workdir.digests)
    files.check_version(stored, FORMAT_VERSION, workdir.digests)
    return Digests(stored["model"], stored["contents"], stored["images"])


def _listed(changes: Sequence[str]) -> str:
    return ", ".join(changes[:_NAMED]) + f" and {len(changes) - _NAMED:,} more" * (len(changes) > _NAMED)
