"""A run's folder: what it holds, and whether a command may continue it."""

from dataclasses import dataclass

from etils import epath

from oddgrid.grpo.settings import Settings
from oddgrid.runtime import files
from oddgrid.runtime.errors import require
from oddgrid.runtime.files import Json, PathLike

FORMAT_VERSION = 1

# These change how a run is computed or stored, and not what it computes.
_MAY_CHANGE = ("parallel.", "checkpoint.", "model.remat", "task.data_dir")


def fixed_keys(settings: Settings) -> Json:
    """The keys that make a run the run that it is."""
    return {key: value for key, value in files.flatten(settings.to_config()).items() if not key.startswith(_MAY_CHANGE)}


@dataclass(frozen=True)
class Workdir:
    root: epath.Path

    @classmethod
    def at(cls, path: PathLike) -> "Workdir":
        require(not files.is_remote(path), f"{path}: a workdir must be a local folder.")
        return cls(files.resolve(path))

    @property
    def base(self) -> epath.Path:
        """Where a new tiny model is kept."""
        return self.root / "base"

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
    def _base_mark(self) -> epath.Path:
        return self.root / ".base-is-ours"

    def claim_base(self) -> epath.Path:
        """`base`, marked so that a run which fails before it begins can be started again in this folder."""
        self._base_mark.touch()
        return self.base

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
            others = set(files.visible_names(self.root)) - ({self.base.name} if self._base_mark.exists() else set())
            require(
                not others,
                f"{self.root} holds other files ({files.describe_contents(self.root)}). Choose another --workdir.",
            )
            return
        fixed = files.differences(fixed_keys(self.settings()), fixed_keys(settings))
        more = f", and {len(fixed) - 3} more" if len(fixed) > 3 else ""
        require(
            not fixed,
            f"{self.root} holds a run with another config: {'; '.join(fixed[:3])}{more}. Choose another --workdir.",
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
