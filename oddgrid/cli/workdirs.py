"""Finds the workdir of a training command, and the config with which a run in it goes on."""

import copy
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from oddgrid.cli import config_file
from oddgrid.io import files, terminal
from oddgrid.io.files import Json
from oddgrid.io.paths import digest
from oddgrid.train import Settings
from oddgrid.train.workdir import migration
from oddgrid.train.workdir.folder import Workdir, fixed_keys

_RUNS = Path("runs")


@dataclass(frozen=True)
class Command:
    file: Path
    plain: Json  # The config as the file gives it.
    config: Json  # With the flags.
    flagged: Collection[str]
    ceiling: float | None = None  # `migration.CEILING`, if a flag gave it.

    def workdir(self, named: str | None) -> tuple[str | Path, Json]:
        """Without a name, the folder under runs/ that holds this run, or else a new one."""
        if named:
            return named, self._continuing(named, is_surely_meant=True) or self.config
        stem = "-".join(filter(None, [self.file.stem, self.config["preset"]]))
        plain, asked = (fixed_keys(Settings.read(own)) for own in (self.plain, self.config))
        new = _RUNS / (f"{stem}-{digest(asked)[:6]}" if files.differences(plain, asked) else stem)
        names = files.visible_names(_RUNS)
        others = [_RUNS / name for name in names if re.fullmatch(rf"{re.escape(stem)}(-[0-9a-f]{{6}})?", name)]
        shorter = None
        for path in [new, *others]:
            config = self._continuing(path, is_surely_meant=path == new)
            if config and self.ceiling in (None, Workdir.at(path).ceiling() or 1):
                if path == new or Workdir.at(path).steps_given()[0] == config["grpo"]["steps"]:
                    return path, config
                shorter = path
        if shorter and not Workdir.at(new).holds_run():
            terminal.warn(f"This is a new run. To give the one in {shorter} more steps, add --workdir={shorter}.")
        return new, self.config

    def _continuing(self, path: str | Path, *, is_surely_meant: bool) -> Json | None:
        """The config with which this command goes on in the folder. None unless that holds its run."""
        folder = Workdir.at(path)
        if not folder.holds_run():
            return None
        if not (conflicts := folder.conflicts(Settings.read(self.config).resolved())):
            return self.config
        stored = folder.settings().to_config()
        is_alike = stored["preset"] == self.config["preset"] and config_file.is_shipped(self.file)
        if conflicts.keys() & set(self.flagged) or not migration.has_preset_changed(
            folder.version(), stored, conflicts, is_surely_meant=is_surely_meant and is_alike
        ):
            return None
        terminal.say(f"{path} began under an earlier definition of its preset, and goes on with its own settings.")
        config, values = copy.deepcopy(stored), files.flatten(self.config)
        for key in self.flagged:
            config_file.put(config, key, values[key])
        return config
