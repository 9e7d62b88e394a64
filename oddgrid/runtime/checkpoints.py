"""Numbered orbax checkpoints that do not depend on the devices that wrote them."""

from dataclasses import dataclass

import jax
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import PyTree

from oddgrid.runtime.errors import UserError, first_line
from oddgrid.runtime.files import Json, check_version

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Saved:
    number: int
    notes: Json


class Checkpoints:
    """Arrays are stored flat, under their paths, so the format owes nothing to any library's classes."""

    def __init__(self, folder: epath.Path, keep: int | None = None, *, read_only: bool = False) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep, read_only=read_only, create=not read_only, cleanup_tmp_directories=not read_only
        )
        self._manager = ocp.CheckpointManager(folder, options=options)

    def latest(self) -> Saved | None:
        number = self._manager.latest_step()
        if number is None:
            return None
        notes = self._read(number, notes=ocp.args.JsonRestore())["notes"]
        check_version(notes, FORMAT_VERSION, self._folder / str(number))
        return Saved(number, notes)

    def save(self, number: int, state: PyTree, notes: Json) -> None:
        """Returns once the arrays are copied off the devices; the files are written in the background."""
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(_by_path(state)),
            notes=ocp.args.JsonSave({"format_version": FORMAT_VERSION, **notes}),
        )
        self._manager.save(number, args=items, force=True)

    def restore(self, saved: Saved, like: PyTree) -> PyTree:
        """Reads the arrays that `like` has, into their shapes, dtypes and shardings."""
        wanted = _by_path(like)
        how = ocp.checkpoint_utils.construct_restore_args(wanted)
        read = self._read(saved.number, state=ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True))
        return jax.tree.unflatten(jax.tree.structure(like), [read["state"][path] for path in wanted])

    def close(self) -> None:
        """Waits for the last save."""
        self._manager.close()

    def _read(self, number: int, **items: ocp.args.CheckpointArgs) -> ocp.args.Composite:
        try:
            return self._manager.restore(number, args=ocp.args.Composite(**items))
        except Exception as error:  # Orbax and TensorStore raise plain exceptions.
            raise UserError(f"{self._folder / str(number)} cannot be read ({first_line(error)}).") from error


def _by_path(tree: PyTree) -> dict[str, jax.Array]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}
