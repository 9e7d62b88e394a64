"""The training loop: an optional supervised warm-up, then GRPO.

Row `step` of either phase describes the weights after that many steps, so a phase of N steps has N + 1
rows. A checkpoint is numbered by the rows before it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from oddgrid.grpo import speed
from oddgrid.grpo.batching import Split
from oddgrid.grpo.curriculum import Curriculum
from oddgrid.grpo.programs import TrainState
from oddgrid.grpo.run import Run, assemble
from oddgrid.grpo.settings import Settings
from oddgrid.grpo.step import GrpoStep, Updates, WarmupStep
from oddgrid.grpo.summary import write_report
from oddgrid.grpo.workdir import Workdir
from oddgrid.runtime import files, hosts, store, terminal
from oddgrid.runtime.checkpoints import Checkpoints
from oddgrid.runtime.errors import Stopped
from oddgrid.runtime.files import Json
from oddgrid.runtime.metrics import Metrics
from oddgrid.runtime.paths import PathLike
from oddgrid.runtime.threads import map_ahead
from oddgrid.vlm import VLM
from oddgrid.vlm.model import Weights

_FLAT_STEPS, _FLAT_SHARE = 10, 0.95


@dataclass(frozen=True)
class _Records:
    """Where a run's progress is kept."""

    folder: Workdir
    metrics: Metrics
    checkpoints: Checkpoints
    must_stop: Callable[[], bool]

    def save(self, state: TrainState, phase: str, step: int, *, stop: bool = False) -> None:
        self.metrics.flush()  # A checkpoint must not outlive the rows before it.
        self.checkpoints.save(len(self.metrics.rows), state, {"phase": phase, "step": step})
        if stop:
            self.checkpoints.wait()
            raise Stopped(f"Stopped by SIGTERM, and saved at step {step} of {phase}.")


def train(config: Any, workdir: PathLike) -> list[Json]:
    """Runs a config to its end, from the workdir's last checkpoint if it has one. Returns the metric rows."""
    settings, folder = Settings.from_config(config), Workdir.at(workdir)
    hosts.on_lead(lambda: folder.check(settings))
    with hosts.shared_folder(folder.root), contextlib.ExitStack() as stack:
        run, trainable = assemble(settings, folder)
        count = sum(weight.size for weight in trainable.values())
        terminal.say(f"Training {count:,} parameters of {settings.model.name}, by {run.policy.placement.describe()}.")
        warmup = WarmupStep(run.policy, settings)
        grpo = GrpoStep(run.policy, settings, run.judge, run.batcher.buckets[-1].tokens)
        steps: dict[str, WarmupStep | GrpoStep] = {"warmup": warmup, "grpo": grpo}

        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(folder.checkpoints, settings.checkpoint.keep)))
        shapes = run.policy.placement.shapes(trainable)
        if hosts.on_lead(checkpoints.numbers):
            trainable.clear()  # Frees the devices for what is read.
        if saved := checkpoints.restore_newest(lambda notes: steps[notes["phase"]].shapes(shapes)):
            rows, phase, step, state = saved.number, saved.notes["phase"], saved.notes["step"], saved.state
            finished = phase == "grpo" and step > settings.grpo.steps
            terminal.say("This run has taken all its steps." if finished else f"Resuming at step {step} of {phase}.")
        else:
            rows, phase, step = 0, "warmup" if settings.warmup.steps else "grpo", 0
            state = steps[phase].start(trainable)
        del trainable, saved

        metrics = stack.enter_context(contextlib.closing(Metrics(folder.root, keep=rows)))
        with hosts.stop_requests() as must_stop:
            records = _Records(folder, metrics, checkpoints, must_stop)
            if phase == "warmup":
                state, step = grpo.start(_warm_up(run, warmup, state, step, records).trainable), 0
                records.save(state, "grpo", 0)
            if step <= settings.grpo.steps:
                state = _reinforce(run, grpo, state, step, records)
            checkpoints.wait()

        if not hosts.on_lead(folder.holds_export):
            _export(run, state.trainable, folder)
        hosts.on_lead(lambda: terminal.show(write_report(run, metrics.rows, folder.root)))
        return metrics.rows


def _warm_up(run: Run, advance: WarmupStep, state: TrainState, step: int, records: _Records) -> TrainState:
    """Goes from one validation to the next, and takes a stretch back if it overshoots `max_accuracy`."""
    settings, saved_at, metrics = run.settings.warmup, step, records.metrics
    order = Curriculum.uniform(len(run.batcher.examples), (run.settings.seed, 0))
    tentative = settings.max_accuracy < 1
    # Only a stop leaves a run between two validations, and then only if its steps are never taken back.
    done = 0 if tentative else step % settings.validate_every
    stride, scores = settings.validate_every - done, {} if done else run.validate(state.trainable)
    with terminal.progress("warm-up", settings.steps, step) as show:
        while stride and step < settings.steps and scores.get("val_accuracy", -1) < settings.stop_accuracy:
            trial, rows = jax.tree.map(jnp.copy, state) if tentative else state, list[Json]()
            end = min(step + stride, settings.steps)
            for now, updates in _batches(run, order, run.warmup_split, range(step, end)):
                trial, losses = advance(trial, updates)
                rows.append({"step": now, "stage": "warmup", "reward": None, **losses, **({} if rows else scores)})
                show(now + 1, f"loss {losses['loss']:.3f}  {_validation_status([*metrics.rows, *rows])}")
                if now + 1 < settings.steps and records.must_stop():
                    metrics.write(*() if tentative else rows)
                    records.save(state if tentative else trial, "warmup", step if tentative else now + 1, stop=True)
            new_scores = run.validate(trial.trainable)
            if new_scores["val_accuracy"] > settings.max_accuracy:
                terminal.say(f"Step {end} passed warmup.max_accuracy, so the warm-up goes back to step {step}.")
                stride //= 2
                continue
            metrics.write(*rows)
            state, step, scores, stride = trial, end, new_scores, settings.validate_every
            if step - saved_at >= run.settings.checkpoint.every and step < settings.steps:
                records.save(state, "warmup", step)
                saved_at = step
    metrics.write({"step": step, "stage": "warmup", "reward": None, **scores})
    return state


def _reinforce(run: Run, grpo: GrpoStep, state: TrainState, first: int, records: _Records) -> TrainState:
    settings, seed, metrics = run.settings.grpo, (run.settings.seed, 1), records.metrics
    if settings.curriculum:
        order = Curriculum.three_stage([one.difficulty for one in run.batcher.examples], settings.stage_steps, seed)
    else:
        order = Curriculum.uniform(len(run.batcher.examples), seed)

    with terminal.progress("GRPO", settings.steps, first) as show:
        for step, updates in _batches(run, order, run.grpo_split, range(first, settings.steps + 1)):
            last, scores, losses = step == settings.steps, Json(), Json()
            if step % settings.validate_every == 0 or last:
                # The warm-up's last row is of the same weights as step 0.
                known = metrics.rows[-1] if step == 0 and metrics.rows else {}
                scores = {k: v for k, v in known.items() if k.startswith("val_")} or run.validate(state.trainable)
            with _profile(records.folder) if step == run.settings.profile_step else contextlib.nullcontext():
                experience = grpo.explore(state, updates, step)
                if not last:
                    state, losses = grpo.learn(state, experience)
            row = {"step": step, "stage": order.stage(step), **experience.metrics, **losses}
            metrics.write(row | (scores and scores | {"samples": experience.samples}))
            del experience  # It may hold activations.
            stop = not last and records.must_stop()
            if last or stop or (step + 1) % run.settings.checkpoint.every == 0:
                records.save(state, "grpo", step + 1, stop=stop)
            _warn_of_trouble(metrics.rows)
            if not last:
                if (step - 1) % settings.validate_every == 0:  # Not step 0, which compiles.
                    terminal.say(speed.describe(row), stderr=True)
                sampled = f"reward {row['reward']:.3f}  accuracy {row['accuracy']:.1%}"
                show(step + 1, f"stage {row['stage']}  {sampled}  {_validation_status(metrics.rows)}")
    return state


def _batches(run: Run, order: Curriculum, split: Split, steps: range) -> Iterator[tuple[int, Updates]]:
    """Prepares each step's input while the devices work on the step before."""
    own_rows = run.policy.placement.own_rows(split.rows)

    def prepare(step: int) -> tuple[int, Updates]:
        return step, run.batcher.updates(order.batch(step, split.prompts), split, own_rows)

    return map_ahead(prepare, steps, workers=1, ahead=1)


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
    hosts.on_lead(lambda: run.base.export(VLM.with_weights(run.policy.config, weights), folder.export))


def _validation_status(rows: list[Json]) -> str:
    newest = next(row for row in reversed(rows) if "val_accuracy" in row)
    return f"validation {newest['val_accuracy']:.1%} at step {newest['step']}"


def _warn_of_trouble(rows: list[Json]) -> None:
    row = rows[-1]
    if row.get("skipped_updates"):
        terminal.warn(f"Step {row['step']} skipped {row['skipped_updates']} update(s) whose gradient was not finite.")
    flat = itertools.takewhile(lambda row: row.get("flat_groups", 0) >= _FLAT_SHARE, reversed(rows))
    if sum(1 for _ in flat) == _FLAT_STEPS:
        terminal.warn(
            f"For {_FLAT_STEPS} steps nearly every group's replies have tied (mean reward {row['reward']:.2f}), so "
            "little is being learned. If the reward is low, add a warm-up or raise grpo.replies or grpo.temperature."
        )
