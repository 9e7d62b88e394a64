"""A run's folder: what it holds, and whether a command may continue it."""

import itertools
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from etils import epath

from oddgrid.io import files, store, terminal
from oddgrid.io.errors import UserError, require
from oddgrid.io.files import Json
from oddgrid.io.paths import PathLike, is_remote
from oddgrid.train.settings import Settings, as_dict
from oddgrid.train.workdir import migration
from oddgrid.vlm import Pretrained, open_pretrained

FORMAT_VERSION = 3  # Version 2 has no digests.json. Version 1 also has fewer keys, and no `earlier_steps`.

# These change how a run is computed or stored, and not what it computes.
_MAY_CHANGE = (
    "parallel.",
    "checkpoint.",
    "logging.",
    "model.remat",
    "model.attention",
    "task.data_dir",
    "task.first_index",  # What it changes is refused as other data.
    "profile_step",
)
_NOTES = ("format_version", "inputs", "earlier_steps", "accepted_changes")  # In config.json, beside the settings.


def fixed_keys(settings: Settings) -> Json:
    """The config keys that identify a run, as opposed to those that may change when it is resumed."""
    keys = migration.without_implied(files.flatten(settings.to_config()))
    return {key: value for key, value in keys.items() if not key.startswith(_MAY_CHANGE)}


def planned_steps(given: Sequence[int]) -> int:
    """The run's first non-zero `grpo.steps`. Its curriculum and learning-rate schedule keep that length."""
    return next(filter(None, given), 0)


@dataclass(frozen=True)
class Workdir:
    root: epath.Path

    @classmethod
    def at(cls, path: PathLike) -> "Workdir":
        return cls(files.resolve(path))

    @property
    def base(self) -> epath.Path:
        """Where a new tiny model is kept, or the copy of a model that `--prepare` made in a bucket."""
        return self.root / "base"

    @property
    def teacher(self) -> epath.Path:
        """A copy of `objective.teacher`, if that is a model of another run, or `--prepare` made it in a bucket."""
        return self.root / "teacher"

    @property
    def data(self) -> epath.Path:
        """The default place for prepared data, if the workdir is in a bucket."""
        return self.root / "data"

    @property
    def checkpoints(self) -> epath.Path:
        return self.root / "checkpoints"

    @property
    def best(self) -> epath.Path:
        """The trainable weights that did best in validation."""
        return self.root / "best"

    @property
    def pictures(self) -> epath.Path:
        """What tools showed, in the groups of `rollouts`."""
        return self.root / "rollout_images"

    @property
    def export(self) -> epath.Path:
        return self.root / "export"

    @property
    def metrics(self) -> epath.Path:
        return self.root / "metrics.jsonl"

    @property
    def adapter(self) -> epath.Path:
        return self.root / "adapter"

    @property
    def rollouts(self) -> epath.Path:
        return self.root / "rollouts.jsonl"

    @property
    def digests(self) -> epath.Path:
        return self.root / "digests.json"

    @property
    def unreadable(self) -> epath.Path:
        """Has a file, named by its digest, for each image at which the run stopped."""
        return self.root / ".unreadable"

    def tracking_id(self) -> str:
        """Names this run to a tracker. A run that begins afresh in the same place has another."""
        if not (path := self.root / ".tracking_id").exists():
            files.write_atomically(path, uuid.uuid4().hex[:16])
        return path.read_text()

    def inputs(self) -> Json:
        """Fingerprints of the model and the data that the run began with."""
        return files.read_object(self._config)["inputs"]

    @property
    def _config(self) -> epath.Path:
        return self.root / "config.json"

    @property
    def _mark(self) -> epath.Path:
        return self.root / ".prepared"

    def claim(self, model: str, teacher: str = "") -> None:
        """Marks `base`, `teacher` and `data` as ours, so that a run can begin in this folder after they are made."""
        if self.holds_run():
            return
        if not self.holds_base(model):
            store.remove_folder(self.base)
        files.write_atomically(self._mark, model)
        named = self.root / ".teacher"
        if teacher != (named.read_text() if named.exists() else ""):
            store.remove_folder(self.teacher)
            files.write_atomically(named, teacher)

    def holds_teacher(self) -> bool:
        return (self.teacher / "config.json").exists()

    def holds_base(self, model: str) -> bool:
        return (self.base / "config.json").exists() and self._mark.exists() and self._mark.read_text() == model

    def holds_export(self) -> bool:
        return (self.export / "config.json").exists()

    def export_damage(self, base: Pretrained | None = None) -> str:
        """What is wrong with an export that was begun or copied and is not whole; else empty."""
        names = files.visible_names(self.export)
        missing = [name for name in (base.exported_files() if base else ["config.json"]) if name not in names]
        if not names or missing:
            return f"{self.export} lacks {', '.join(missing)}." if names else ""
        try:
            open_pretrained(self.export)
        except UserError as error:
            return str(error)
        return ""

    def keep_export(self, base: Pretrained) -> bool:
        """Whether there is a whole export. If not, this makes way for one."""
        if damage := self.export_damage(base):
            terminal.warn(f"The export is not whole, so it is written again from the checkpoint. {damage}")
            self._set_export_aside("damaged")
        return self.holds_export()

    def _set_export_aside(self, label: str) -> None:
        """Renames the export and the adapter. A bucket cannot rename a folder, so there they are removed."""
        for folder in (self.export, self.adapter):
            if is_remote(folder):
                store.remove_folder(folder)
            elif folder.exists():
                names = (self.root / f"{folder.name}-{label}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
                folder.rename(next(name for name in names if not name.exists()))

    def holds_run(self) -> bool:
        """False also for a model folder, which has a config.json of another kind."""
        return self._config.exists() and "format_version" in files.read_object(self._config)

    def settings(self) -> Settings:
        stored = files.read_object(self._config)
        files.check_version(stored, FORMAT_VERSION, self._config)
        migration.pop_ceiling(stored)
        return Settings.read({key: value for key, value in stored.items() if key not in _NOTES})

    def version(self) -> int:
        return files.read_object(self._config)["format_version"]

    def ceiling(self) -> float | None:
        return migration.pop_ceiling(files.read_object(self._config))

    def admit(self, config: Any) -> Settings:
        """The config's settings, if they may run here."""
        ceiling = migration.pop_ceiling(config := as_dict(config))
        require(
            ceiling is None or ceiling >= 1 or self.holds_run(),
            f"{migration.CEILING} is gone, since taking back good SFT steps flatters the gain from RL. Remove it.",
        )
        settings = Settings.read(config).resolved() if self.holds_run() else Settings.from_config(config)
        self.check(settings)
        if settings.objective.warning:
            terminal.warn(f"{settings.objective.warning} This run goes on with the bound that it began with.")
        return settings

    def check(self, settings: Settings) -> None:
        """Refuses a folder that holds anything but this run, which may be given more steps."""
        if not self.holds_run():
            others = set(files.visible_names(self.root)) - (
                {self.base.name, self.data.name, self.teacher.name} if self._mark.exists() else set()
            )
            require(
                not others,
                f"{self.root} holds other files ({files.describe_contents(self.root)}). Choose another --workdir.",
            )
            return
        fixed = list(self.conflicts(settings).values())
        more = f", and {len(fixed) - 3} more" if len(fixed) > 3 else ""
        require(
            not fixed,
            f"{self.root} holds a run with another config: {'; '.join(fixed[:3])}{more}. "
            "Repeat its --config.KEY flags to resume it, or choose another --workdir.",
        )

    def conflicts(self, settings: Settings) -> dict[str, str]:
        """The keys in which resolved settings differ from the run's, each with a phrase that says how."""
        stored = fixed_keys(self.settings())
        if settings.grpo.steps >= planned_steps(self.steps_given()):
            stored["grpo.steps"] = settings.grpo.steps
        return files.differences(stored, fixed_keys(settings))

    def require_model(self, fingerprint: str, *, is_same: bool = True) -> None:
        """Refuses a model that has changed under the same name since the run began."""
        require(
            is_same and fingerprint == self.inputs()["model"],
            f"The model changed after the run in {self.root} began. Choose another --workdir.",
        )

    def begin(self, settings: Settings, inputs: Json) -> None:
        if not self.holds_run():
            files.write_json(self._config, {"format_version": FORMAT_VERSION, **settings.to_config(), "inputs": inputs})

    def replace_inputs(self, inputs: Json) -> None:
        if inputs != self.inputs():
            self._update(inputs=inputs)

    def accepted_changes(self) -> list[Json]:
        """Each time that the run went on with other code or data: after which step, and what had changed."""
        return files.read_object(self._config).get("accepted_changes", [])

    def record_changes(self, changes: Json) -> None:
        self._update(accepted_changes=[*self.accepted_changes(), changes])

    def _update(self, **entries: Any) -> None:
        """It keeps the version with which the run began, which says what its preset may have been."""
        files.write_json(self._config, files.read_object(self._config) | entries)

    def steps_given(self) -> list[int]:
        """Each value that `grpo.steps` has had, in turn."""
        return [*files.read_object(self._config).get("earlier_steps", ()), self.settings().grpo.steps]

    def give_steps(self, steps: int, taken: int | None) -> None:
        """Changes the run's `grpo.steps`. `taken` is the restored checkpoint's main-phase steps, or None if none."""
        given, stored = self.steps_given(), files.read_object(self._config)
        if steps == given[-1]:
            return
        require(
            taken is not None or not self.holds_export(),
            f"{self.root} has no checkpoint to go on from. Start a new run with --config.model.name={self.export}.",
        )
        require(
            steps >= (taken or 0), f"The run in {self.root} has taken {taken} steps, so grpo.steps cannot be {steps}."
        )
        terminal.say(f"The run now has {steps} steps, in place of {given[-1]}.")
        self._set_export_aside(f"step{given[-1]}")
        self._update(grpo=stored["grpo"] | {"steps": steps}, earlier_steps=given)
