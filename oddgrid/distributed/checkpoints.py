"""Numbered orbax checkpoints that do not depend on the devices or hosts that wrote them."""

import contextlib
import functools
import json
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath
from jaxtyping import Array, PyTree

from oddgrid.distributed import hosts
from oddgrid.io import files, store, terminal
from oddgrid.io.errors import UserError, first_line, require
from oddgrid.io.files import Json
from oddgrid.io.paths import digest, is_remote

FORMAT_VERSION = 2  # Version 1 has fewer notes.

_COMMITTED = "commit_success.txt"  # Orbax's last file where it cannot finish by renaming the folder.
# A checkpoint, or one that was being written or removed. Anything else in the folder is the user's, such as 40.best.
_OURS = re.compile(r"(0|[1-9][0-9]*)(\.removed|\.orbax-checkpoint-tmp(-[0-9]+)?)?")
# Failures of the network, of credentials or of memory, which must not cost a good checkpoint.
_NOT_THE_FILES = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|RESOURCE_EXHAUSTED|UNAUTHENTICATED|PERMISSION_DENIED|Forbidden"
    "|(Memory|Timeout|Permission|Http|Refresh|Transport|Connect\\w*)Error|Input/output error"
)


@dataclass(frozen=True)
class Saved:
    number: int
    notes: Json
    state: PyTree


class Checkpoints:
    """Arrays are stored flat, under their paths, so the format owes nothing to any library's classes.

    All hosts call every method. A checkpoint is removed only once a newer one is complete.
    """

    def __init__(self, folder: epath.Path, keep: int | None = None) -> None:
        """Without `keep` it only reads."""
        self._folder, self._keep = folder, keep
        self._saving: int | None = None
        self._newest: int | None = None

    def numbers(self) -> list[int]:
        """Of the complete checkpoints, newest first."""
        names = [name for name in files.visible_names(self._folder) if name.isdecimal() and _OURS.fullmatch(name)]
        complete = [
            name for name in names if not is_remote(self._folder) or (self._folder / name / _COMMITTED).exists()
        ]
        return sorted(map(int, complete), reverse=True)

    def notes(self) -> list[tuple[int, Json]]:
        """The number and notes of each checkpoint whose notes can be read, newest first. One host may call it alone."""
        found = []
        for number in self.numbers():
            with contextlib.suppress(OSError, ValueError, KeyError):
                found.append((number, self._stored_notes(number)["notes"]))
        return found

    def restore_newest(self, like: Callable[[Json], PyTree], among: list[int] | None = None) -> Saved | None:
        """Reads the arrays that `like(notes)` has, into their shapes, dtypes and shardings.

        A damaged checkpoint is reported, and passed over for an older one.
        """
        numbers, saved = among or hosts.on_lead(self.numbers), None
        for number in numbers:
            try:
                saved, self._newest = self._restore(number, like), number
                break
            except _DamagedError as error:
                damage = f"The checkpoint {self._folder / str(number)} is damaged ({error})"
                require(number != numbers[-1], f"{damage}, and there is no older one. Nothing was removed.")
                terminal.warn(f"{damage}. Trying the one before it.")
        if self._keep:
            hosts.on_lead(lambda: self._remove_all_but([n for n in numbers if saved and n <= saved.number]))
        return saved

    def save(self, number: int, state: PyTree, notes: Json) -> None:
        """Returns once the arrays are copied off the devices; the files are written in the background."""
        self.wait()
        if number == self._newest:  # A stop that came before any new row.
            return
        self._newest, arrays = number, _by_path(state)
        notes = {**notes, "checksums": _checksums(arrays)}
        stored = {"format_version": FORMAT_VERSION, "notes": notes, "digest": digest(notes)}
        self._saving = number
        with self._reporting_failure():
            items = ocp.args.Composite(state=ocp.args.PyTreeSave(arrays), notes=ocp.args.JsonSave(stored))
            self._writer.save(self._folder / str(number), args=items, force=True)  # Some buckets keep emptied folders.

    def wait(self) -> None:
        """Waits for the last save to finish, and then removes all but the newest `keep` checkpoints."""
        if self._saving is not None:
            with self._reporting_failure():
                self._writer.wait_until_finished()
            self._saving = None
            hosts.on_lead(lambda: self._remove_all_but(self.numbers()[: self._keep]))

    def close(self) -> None:
        """Lets the last save finish, unless there are other hosts: after a failure, they may never come."""
        if hosts.count() == 1:
            self.wait()
        if "_writer" in vars(self) and self._saving is None:
            self._writer.close()

    @functools.cached_property
    def _writer(self) -> ocp.AsyncCheckpointer:
        return ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore raise plain exceptions.
            failed, self._saving, intact = self._saving, None, self.numbers()
            del self._writer
            cause = "the disk is full" if "No space left" in str(error) else first_line(error)
            left = (
                f"Checkpoint {intact[0]} is intact: the same command goes on from it"
                if intact
                else "There is no older checkpoint"
            )
            raise UserError(
                f"The checkpoint {self._folder / str(failed)} was not written ({cause}). {left}."
            ) from error

    def _restore(self, number: int, like: Callable[[Json], PyTree]) -> Saved:
        folder = self._folder / str(number)
        with _unless_damaged(folder):
            stored = self._stored_notes(number)
            require(stored["digest"] == digest(stored["notes"]), "its notes have changed")
        files.check_version(stored, FORMAT_VERSION, folder)
        notes, state = stored["notes"], like(stored["notes"])
        wanted = _by_path(state)
        how = ocp.checkpoint_utils.construct_restore_args(wanted)
        with _unless_damaged(folder):
            # The bare handler, since a checkpointer would wait at a barrier for a host whose read has failed.
            arguments = ocp.args.PyTreeRestore(wanted, restore_args=how, partial_restore=True)
            arrays = ocp.PyTreeCheckpointHandler().restore(folder / "state", args=arguments)
        for path, checksum in _checksums(arrays).items():
            if checksum != notes["checksums"][path]:
                raise _DamagedError(f"{path} has changed")
        return Saved(number, notes, jax.tree.unflatten(jax.tree.structure(state), [arrays[path] for path in wanted]))

    def _stored_notes(self, number: int) -> Json:
        return json.loads((self._folder / str(number) / "notes" / "metadata").read_bytes())

    def _remove_all_but(self, kept: list[int]) -> None:
        for name in files.visible_names(self._folder):
            if _OURS.fullmatch(name) and name not in map(str, kept):
                # First what marks it complete, so that a kill here leaves nothing that passes for a checkpoint.
                doomed = self._folder / name
                if is_remote(doomed):
                    (doomed / _COMMITTED).unlink(missing_ok=True)
                elif name.isdecimal():
                    store.remove_folder(self._folder / f"{name}.removed")
                    doomed = doomed.rename(self._folder / f"{name}.removed")
                store.remove_folder(doomed)


class _DamagedError(Exception):
    pass


@contextlib.contextmanager
def _unless_damaged(folder: epath.Path) -> Iterator[None]:
    """Raises `_DamagedError` on every host if the block fails on any, unless the cause may lie outside the files."""
    failure = None
    try:
        yield
    except Exception as error:
        whole_story = "".join(traceback.format_exception_only(cause)[-1] for cause in _causes(error))
        failure = first_line(error)[:120], bool(_NOT_THE_FILES.search(whole_story))
    failures = list(filter(None, hosts.gather(failure)))
    for cause, passing in failures:
        require(not passing, f"{folder} could not be read ({cause}). Nothing was removed; try again.")
    if failures:
        raise _DamagedError(failures[0][0])


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _by_path(tree: PyTree) -> dict[str, jax.Array]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def _checksums(arrays: dict[str, jax.Array]) -> dict[str, int]:
    """Orbax checks its indexes and not its data. A wrapping sum of the bits is the same for any sharding."""
    return {path: int(total) for path, total in jax.device_get(_sum_bits(arrays)).items()}


@jax.jit
def _sum_bits(arrays: dict[str, Array]) -> dict[str, Array]:
    return {path: x.view(f"uint{8 * x.dtype.itemsize}").sum(dtype=jnp.uint32) for path, x in arrays.items()}
