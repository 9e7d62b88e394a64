"""The training loop: the optional SFT warm-up and the main phase, with validation and checkpoints between steps."""

import contextlib
import itertools
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from oddgrid.distributed import hosts
from oddgrid.distributed.signals import stop_requests
from oddgrid.envs import Env
from oddgrid.io import files, store, terminal
from oddgrid.io.errors import Stopped, UserError
from oddgrid.io.files import Json
from oddgrid.io.paths import PathLike
from oddgrid.train.algorithms import Algorithm
from oddgrid.train.metrics import speed
from oddgrid.train.metrics.groups import describe_listed, describe_sampled
from oddgrid.train.metrics.log import Callback, Metrics
from oddgrid.train.metrics.report import RunReport
from oddgrid.train.metrics.trackers import check_installed
from oddgrid.train.objects import with_objects
from oddgrid.train.phases import Phase, phases
from oddgrid.train.run import Run, assemble
from oddgrid.train.step import Batch
from oddgrid.train.update import TrainState
from oddgrid.train.workdir.folder import Workdir
from oddgrid.train.workdir.models import base_name
from oddgrid.train.workdir.progress import MAIN, WARMUP, Position, Progress
from oddgrid.vlm import VLM
from oddgrid.vlm.config import PARTS
from oddgrid.vlm.model import Weights

_FLAT_STEPS, _FLAT_SHARE = 10, 0.95
_LEAST_LEGAL_SHARE = 0.001


def train(
    config: Any,
    workdir: PathLike,
    callback: Callback | None = None,
    *,
    data: Any = None,
    validation: Any = None,
    reward: Callable[..., Any] | Sequence[Any] | None = None,
    env: Env | None = None,
    algorithm: Algorithm | None = None,
    accept_changes: bool = False,
) -> list[Json]:
    """Runs a config to its end, from the workdir's last checkpoint if it has one. Returns the metric rows.

    `callback` gets each new row as it is written, on the first host. With `accept_changes`, a run goes on although
    its code or data has been edited, and records that. The other keywords give objects in place of the config's
    `task.train`, `task.validation`, `task.reward`, `task` and `objective.name`.
    """
    folder = Workdir.at(workdir)
    config = with_objects(config, data=data, validation=validation, reward=reward, env=env, algorithm=algorithm)
    settings = hosts.together(lambda: folder.admit(config))
    check_installed(settings)
    with hosts.shared_folder(folder.root), contextlib.closing(Progress(folder, settings)) as progress:
        run, trainable = assemble(settings, folder, accept_changes=accept_changes)
        count = sum(weight.size for weight in trainable.values())
        terminal.say(f"Training {count:,} parameters of {settings.model.name}, by {run.policy.placement.describe()}.")
        terminal.say(f"Its parts: {', '.join(f'{part} {settings.model.training(part)}' for part in PARTS)}.")
        phase = phases(run)
        start, rows = _starting_point(phase, trainable, progress)
        report = RunReport(folder, settings, phase[MAIN].title, run.data, run.validate.samples)
        with Metrics(folder, settings, rows, callback) as metrics:
            with stop_requests() as stop_signal, report.written_on_failure(metrics):
                final = _Loop(run, metrics, progress, report, stop_signal).run_phases(phase, start)
            if not hosts.on_lead(lambda: folder.keep_export(run.base)):
                _export(run, final, folder)
            hosts.on_lead(lambda: terminal.show(report.write(metrics.rows)))
            return metrics.rows


@dataclass
class _Start:
    """The loop takes the state out of it, so that no reference keeps a warm-up's optimiser state alive."""

    states: list[TrainState]
    position: Position


def _starting_point(phase: dict[str, Phase], trainable: Weights, progress: Progress) -> tuple[_Start, list[Json]]:
    """The newest checkpoint and its rows, or else a new state. It empties `trainable`."""
    run = phase[MAIN].run
    shapes = run.policy.placement.shapes(trainable)
    if progress.has_checkpoint():
        trainable.clear()
    if resumed := progress.resume(lambda name: phase[name].trainer.updater.shapes(shapes)):
        at = resumed.position
        is_finished = at.phase == MAIN and at.step > run.settings.grpo.steps
        terminal.say(
            "This run has taken all its steps." if is_finished else f"Resuming at {phase[at.phase].at(at.step)}."
        )
        return _Start([resumed.state], at), resumed.rows
    first = WARMUP if run.settings.warmup.steps else MAIN
    state = phase[first].trainer.updater.start(trainable.copy())
    trainable.clear()
    return _Start([state], Position(first, 0)), []


@dataclass(frozen=True)
class _Loop:
    run: Run
    metrics: Metrics
    progress: Progress
    report: RunReport
    stop_signal: Callable[[], int]

    def run_phases(self, phase: dict[str, Phase], start: _Start) -> Weights:
        """The trained weights."""
        state, at, steps = start.states.pop(), start.position, self.run.settings.grpo.steps
        if at.phase == WARMUP:
            # The warm-up's optimiser state is freed before the next is made.
            state = self._run_phase(phase[WARMUP], state, at.step)._replace(optimizer=())
            state, at = phase[MAIN].trainer.updater.start(state.trainable), Position(MAIN, 0)
            self._save(state, at)
        if at.step <= steps:
            state = self._run_phase(phase[MAIN], state, at.step)
            self._save(state, Position(MAIN, steps + 1), final=True)
        self.progress.wait()
        return state.trainable

    def _run_phase(self, phase: Phase, state: TrainState, first: int) -> TrainState:
        with terminal.progress(phase.title, phase.steps, first) as show:
            for step, batch in phase.batches(range(first, phase.steps + 1)):
                with self._saved_on_failure(state, Position(phase.name, step)):
                    scores = self._validate(phase, state, step)
                    is_last = step == phase.steps or scores.get("val_accuracy", -1) >= phase.stop_accuracy
                    state, row = self._step(phase, state, step, batch, scores, learns=not is_last)
                self.metrics.write(row)
                _warn_of_trouble(self.metrics.rows)
                if is_last and step < phase.steps:
                    terminal.say(f"The warm-up ends at step {step}, at {scores['val_accuracy']:.1%} in validation.")
                if is_last:
                    break
                self._between_steps(phase, state, step + 1)
                if phase.name == MAIN and (step - 1) % phase.validate_every == 0:  # Not step 0, which compiles.
                    terminal.say(speed.describe(row), stderr=True)
                show(step + 1, _status(self.metrics.rows))
        return state

    def _validate(self, phase: Phase, state: TrainState, step: int) -> Json:
        """Empty unless the step is due for it."""
        if not phase.validates(step):
            return {}
        # The warm-up's last row is of the same weights as the main phase's first.
        before = self.metrics.rows[-1] if step == 0 and self.metrics.rows and not self.progress.lost_rows else {}
        scores = {key: value for key, value in before.items() if key.startswith("val_")}
        scores = scores or self.run.validate(state.trainable)
        if step == 0 and (teacher := phase.trainer.teacher):
            scores["val_teacher_accuracy"] = self.run.validate.of_teacher(teacher, state.reference)
            _report_lead(scores["val_teacher_accuracy"], scores["val_accuracy"])
        if phase.name == MAIN:
            self.progress.keep_if_best(state.trainable, step, scores)
        return scores

    def _step(
        self, phase: Phase, state: TrainState, step: int, batch: Batch, scores: Json, *, learns: bool
    ) -> tuple[TrainState, Json]:
        """The next state, and the step's row. A phase's last row makes no update, but still samples."""
        trainer, settings, folder = phase.trainer, self.run.settings, self.run.workdir
        row: Json = {"step": step, "stage": phase.stage(step), "reward": None}
        row |= scores.get("val_metrics", {})  # For a last row that has no episodes of its own.
        if not (learns or trainer.algorithm.samples):
            return state, row | scores
        with _profile(folder) if phase.name == MAIN and step == settings.profile_step else contextlib.nullcontext():
            if learns:
                state, rollouts, learned = trainer.step(state, step, batch, phase.substitutes(step))
            else:
                groups = trainer.sample_and_reward(state.trainable, step, batch, phase.substitutes(step))
                rollouts, learned = trainer.advantages(groups), {}
        if trainer.algorithm.samples:
            seen = describe_sampled(rollouts, settings.logging.groups, folder.pictures, resamples=trainer.resamples)
        else:
            seen = describe_listed(rollouts)
        self.metrics.write_groups(step, seen.logs)
        samples = {"samples": seen.samples} if scores and seen.samples else {}
        return state, row | seen.metrics | learned | samples | scores

    def _between_steps(self, phase: Phase, state: TrainState, step: int) -> None:
        """Saves if that is due, and stops if a signal has asked for that."""
        number = self.stop_signal()
        if number or step % self.run.settings.checkpoint.every == 0:
            self._save(state, Position(phase.name, step))
        if number:
            self.progress.wait()
            cause, stop = ("Ctrl-C", KeyboardInterrupt) if number == signal.SIGINT else ("SIGTERM", Stopped)
            raise stop(f"Stopped by {cause}, and saved at {phase.at(step)}.")
        self.report.write_if_due(self.metrics)

    @contextlib.contextmanager
    def _saved_on_failure(self, state: TrainState, position: Position) -> Iterator[None]:
        """A reward that stays down costs no step. Other hosts may not have failed, and a save needs them all."""
        try:
            yield
        except UserError:
            is_intact = not any(leaf.is_deleted() for leaf in jax.tree.leaves(state))
            if position.step and is_intact and hosts.count() == 1:
                self._save(state, position)
            raise

    def _save(self, state: TrainState, position: Position, *, final: bool = False) -> None:
        self.metrics.flush()
        self.progress.save(state, position, self.metrics.rows, final=final)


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
        name, trained = str(base_name(run.settings, folder)), {key: weights[key] for key in trainable}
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


def _report_lead(teacher: float, student: float) -> None:
    scores = f"In validation the teacher scores {teacher:.1%}, and the student {student:.1%}."
    if teacher > student:
        terminal.say(scores)
    else:
        terminal.warn(f"{scores} A teacher that is not ahead has little to teach.")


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
    if sum(1 for _ in flat) == _FLAT_STEPS and "teacher_kl" not in row:
        terminal.warn(
            f"For {_FLAT_STEPS} steps nearly every group's replies have tied (mean reward {row['reward']:.2f}), so "
            "little is being learned: a zero-variance group has no advantages. If the reward is low, add an SFT "
            "warm-up, or raise grpo.replies or grpo.temperature."
        )
