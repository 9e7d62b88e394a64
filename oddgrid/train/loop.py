"""The training loop. It runs the optional SFT warm-up and then the main phase, and knows no method and no task."""

import contextlib
import itertools
import signal
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oddgrid.distributed import hosts
from oddgrid.distributed.signals import stop_requests
from oddgrid.io import files, store, terminal
from oddgrid.io.errors import Stopped
from oddgrid.io.files import Json
from oddgrid.io.paths import PathLike
from oddgrid.train import speed
from oddgrid.train.metrics import Callback
from oddgrid.train.phases import MAIN, WARMUP, Phase, phases
from oddgrid.train.programs import TrainState
from oddgrid.train.records import Position, Records, open_records
from oddgrid.train.run import Run, assemble
from oddgrid.train.settings import TINY
from oddgrid.train.summary import write_report
from oddgrid.train.trackers import check_installed
from oddgrid.train.workdir import Workdir
from oddgrid.vlm import VLM
from oddgrid.vlm.config import PARTS
from oddgrid.vlm.model import Weights

_FLAT_STEPS, _FLAT_SHARE = 10, 0.95
_LEAST_LEGAL_SHARE = 0.001


def train(
    config: Any, workdir: PathLike, callback: Callback | None = None, *, accept_changes: bool = False
) -> list[Json]:
    """Runs a config to its end, from the workdir's last checkpoint if it has one. Returns the metric rows.

    `callback` gets each new row as it is written, on the first host. With `accept_changes`, a run goes on although
    its code or data has been edited, and records that.
    """
    folder = Workdir.at(workdir)
    settings = hosts.together(lambda: folder.admit(config))
    check_installed(settings)
    with hosts.shared_folder(folder.root), contextlib.ExitStack() as stack:
        run, trainable = assemble(settings, folder, accept_changes=accept_changes)
        count = sum(weight.size for weight in trainable.values())
        terminal.say(f"Training {count:,} parameters of {settings.model.name}, by {run.policy.placement.describe()}.")
        terminal.say(f"Its parts: {', '.join(f'{part} {settings.model.training(part)}' for part in PARTS)}.")
        phase, shapes = phases(run), run.policy.placement.shapes(trainable)
        records, resumed = stack.enter_context(
            open_records(run, folder, lambda name: phase[name].step.programs.shapes(shapes), trainable.clear, callback)
        )
        if resumed:
            state, at = resumed
            finished = at.phase == MAIN and at.step > settings.grpo.steps
            terminal.say(
                "This run has taken all its steps." if finished else f"Resuming at {phase[at.phase].at(at.step)}."
            )
        else:
            at = Position(WARMUP if settings.warmup.steps else MAIN, 0)
            state = phase[at.phase].step.programs.start(trainable.copy())
        trainable.clear()
        del resumed

        with stop_requests() as stop_signal:
            if at.phase == WARMUP:
                # The warm-up's optimiser state is freed before the next is made.
                state = _run_phase(phase[WARMUP], state, at, records, stop_signal)._replace(optimizer=())
                state, at = phase[MAIN].step.programs.start(state.trainable), Position(MAIN, 0)
                records.save(state, at)
            if at.step <= settings.grpo.steps:
                state = _run_phase(phase[MAIN], state, at, records, stop_signal)
                records.save(state, Position(MAIN, settings.grpo.steps + 1), final=True)
            records.checkpoints.wait()

        if not hosts.on_lead(lambda: folder.keep_export(run.base)):
            _export(run, state.trainable, folder)
        hosts.on_lead(lambda: terminal.show(write_report(run, records.metrics.rows, folder)))
        return records.metrics.rows


def _run_phase(
    phase: Phase, state: TrainState, start: Position, records: Records, stop_signal: Callable[[], int]
) -> TrainState:
    run, metrics, due = phase.run, records.metrics, start.validate_at or start.step
    capped = phase.max_accuracy < 1
    with terminal.progress(phase.title, phase.steps, start.step) as show:
        for step, slots in phase.batches(range(start.step, phase.steps + 1)):
            scores, last = Json(), step == phase.steps
            if last or (step == due if capped else phase.validates(step)):
                # The warm-up's last row is of the same weights as the main phase's first.
                known = metrics.rows[-1] if step == 0 and metrics.rows and not records.lost_rows else {}
                scores = {k: v for k, v in known.items() if k.startswith("val_")} or run.validate(state.trainable)
                last = last or scores["val_accuracy"] >= phase.stop_accuracy
                if capped and not last:
                    due = _furthest_under_cap(phase, state, step)
                    last = due == step

            row: Json = {"step": step, "stage": phase.stage(step), "reward": None}
            row |= scores.get("val_metrics", {})  # For a last row that has no episodes of its own.
            if not last or phase.step.method.samples:
                profiled = phase.name == MAIN and step == run.settings.profile_step
                with _profile(records.folder) if profiled else contextlib.nullcontext():
                    rollouts = phase.collect(state.trainable, step, slots)
                    state, learned = (state, {}) if last else phase.step.learn(state, rollouts)
                row |= (
                    rollouts.metrics | learned | ({"samples": rollouts.samples} if scores and rollouts.samples else {})
                )
                metrics.write_groups(step, rollouts.logs)
                del rollouts  # They hold the step's pixels.
            metrics.write(row | scores)
            _warn_of_trouble(metrics.rows)
            if last and step < phase.steps:
                terminal.say(f"The {phase.title} ends at step {step}, at {scores['val_accuracy']:.1%} in validation.")
            if last:
                break

            number = stop_signal()
            if number or (step + 1) % run.settings.checkpoint.every == 0:
                records.save(state, Position(phase.name, step + 1, due if capped else None))
            if number:
                records.checkpoints.wait()
                cause, stop = ("Ctrl-C", KeyboardInterrupt) if number == signal.SIGINT else ("SIGTERM", Stopped)
                raise stop(f"Stopped by {cause}, and saved at {phase.at(step + 1)}.")
            if phase.name == MAIN and (step - 1) % phase.validate_every == 0:  # Not step 0, which compiles.
                terminal.say(speed.describe(row), stderr=True)
            show(step + 1, _status(metrics.rows))
    return state


def _furthest_under_cap(phase: Phase, state: TrainState, start: int) -> int:
    """The step of the next validation, which must not pass `max_accuracy`. Ever shorter runs are tried on a copy."""
    stride = phase.validate_every
    while stride:
        trial, end = jax.tree.map(jnp.copy, state), min(start + stride, phase.steps)
        for step, slots in phase.batches(range(start, end)):
            trial = phase.step.learn(trial, phase.collect(trial.trainable, step, slots))[0]
        if phase.run.validate(trial.trainable)["val_accuracy"] <= phase.max_accuracy:
            return end
        terminal.say(f"Step {end} passed warmup.max_accuracy, so the warm-up goes back to step {start}.")
        stride //= 2
    return start


@contextlib.contextmanager
def _profile(folder: Workdir) -> Iterator[None]:
    if not hosts.is_lead():
        yield
        return
    store.remove_folder(folder.root / "profile")
    with files.staged_folder(folder.root / "profile") as staging, jax.profiler.trace(staging):
        yield


def _export(run: Run, trainable: Weights, folder: Workdir) -> None:
    weights = {}
    for name, weight in (run.policy.frozen | trainable).items():
        whole = run.policy.placement.whole(weight)  # Every host takes part.
        weights[name] = np.asarray(whole) if hosts.is_lead() else None
    if run.policy.config.lora:  # First, since the export is what marks the run as finished.
        name, trained = (
            str(folder.base) if run.settings.model.name == TINY else run.settings.model.name,
            {k: weights[k] for k in trainable},
        )
        hosts.on_lead(lambda: store.remove_folder(folder.adapter))
        hosts.on_lead(lambda: run.base.export_adapter(run.policy.config, trained, name, folder.adapter))
    hosts.on_lead(lambda: run.base.export(VLM.with_weights(run.policy.config, weights), folder.export))


def _status(rows: list[Json]) -> str:
    row, validated = rows[-1], next((row for row in reversed(rows) if "val_accuracy" in row), None)
    words = [f"stage {row['stage']}"] * (row["stage"] != WARMUP)
    if row["reward"] is not None:
        words.append(f"reward {row['reward']:.3f}  accuracy {row['accuracy']:.1%}")
    elif row["loss"] is not None:
        words.append(f"loss {row['loss']:.3f}")
    if validated:
        words.append(f"validation {validated['val_accuracy']:.1%} at step {validated['step']}")
    return "  ".join(words)


def _warn_of_trouble(rows: list[Json]) -> None:
    row = rows[-1]
    if row.get("skipped_updates"):
        terminal.warn(f"Step {row['step']} skipped {row['skipped_updates']} update(s) whose gradient was not finite.")
    if row["step"] == 0 and row.get("legal_share", 1) < _LEAST_LEGAL_SHARE:
        terminal.warn(
            "The model hardly ever gives a legal reply (one that could earn a reward), so the exact method has "
            "little to learn from. Add an SFT warm-up, or lengthen it."
        )
    flat = itertools.takewhile(lambda row: row.get("flat_groups", 0) >= _FLAT_SHARE, reversed(rows))
    if sum(1 for _ in flat) == _FLAT_STEPS:
        terminal.warn(
            f"For {_FLAT_STEPS} steps nearly every group's replies have tied (mean reward {row['reward']:.2f}), so "
            "little is being learned: a zero-variance group has no advantages. If the reward is low, add an SFT "
            "warm-up, or raise grpo.replies or grpo.temperature."
        )
