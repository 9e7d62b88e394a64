"""A run's folder: what it holds, and whether a command may continue it."""

from dataclasses import dataclass

from etils import epath

from oddgrid.grpo.settings import Settings
from oddgrid.runtime import files, store
from oddgrid.runtime.errors import require
from oddgrid.runtime.files import Json
from oddgrid.runtime.paths import PathLike

FORMAT_VERSION = 1

# These change how a run is computed or stored, and not what it computes.
_MAY_CHANGE = ("parallel.", "checkpoint.", "model.remat", "model.attention", "task.data_dir", "profile_step")


def fixed_keys(settings: Settings) -> Json:
    """The keys that make a run the run that it is."""
    return {key: value for key, value in files.flatten(settings.to_config()).items() if not key.startswith(_MAY_CHANGE)}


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
    def data(self) -> epath.Path:
        """The default place for prepared data, if the workdir is in a bucket."""
        return self.root / "data"

    @property
    def checkpoints(self) -> epath.Path:
        return self.root / "checkpoints"

    @property
    def export(self) -> epath.Path:
        return self.root / "export"

    @property
    def _config(self) -> epath.Path:
        return self.root / "config.json"

    @property
    def _mark(self) -> epath.Path:
        return self.root / ".prepared"

    def claim(self, model: str) -> None:
        """Marks `base` and `data` as ours, so that a run can begin in this folder after they are made."""
        if self.holds_run():
            return
        if not self.holds_base(model):
            store.remove_folder(self.base)
        files.write_atomically(self._mark, model)

    def holds_base(self, model: str) -> bool:
        return (self.base / "config.json").exists() and self._mark.exists() and self._mark.read_text() == model

    def holds_export(self) -> bool:
        return (self.export / "config.json").exists()

    def holds_run(self) -> bool:
        """False also for a model folder, which has a config.json of another kind."""
        return self._config.exists() and "format_version" in files.read_object(self._config)

    def settings(self) -> Settings:
        stored = files.read_object(self._config)
        files.check_version(stored, FORMAT_VERSION, self._config)
        return Settings.from_config({k: v for k, v in stored.items() if k not in ("format_version", "inputs")})

    def check(self, settings: Settings) -> None:
        """Refuses a folder that holds anything but this run."""
        if not self.holds_run():
            others = set(files.visible_names(self.root)) - (
                {self.base.name, self.data.name} if self._mark.exists() else set()
            )
            require(
                not others,
                f"{self.root} holds other files ({files.describe_contents(self.root)}). Choose another --workdir.",
            )
            return
        fixed = files.differences(fixed_keys(self.settings()), fixed_keys(settings))
        more = f", and {len(fixed) - 3} more" if len(fixed) > 3 else ""
        require(
            not fixed,
            f"{self.root} holds a run with another config: {'; '.join(fixed[:3])}{more}. "
            "Repeat its --config.KEY flags to resume it, or choose another --workdir.",
        )

    def check_inputs(self, inputs: Json) -> None:
        """Refuses a model or data that has changed under the same name since the run began."""
        stored = files.read_object(self._config)["inputs"]
        changed = [name for name in inputs if inputs[name] != stored[name]]
        require(
            not changed,
            f"The {' and '.join(changed)} changed after the run in {self.root} began. Choose another --workdir.",
        )

    def begin(self, settings: Settings, inputs: Json) -> None:
        if self.holds_run():
            self.check_inputs(inputs)
        else:
            files.write_json(self._config, {"format_version": FORMAT_VERSION, **settings.to_config(), "inputs": inputs})
