"""The training loop: an optional supervised warm-up, then GRPO.

Row `step` of either phase describes the weights after that many steps, so a phase of N steps has N + 1
rows. A checkpoint is numbered by the rows before it.
"""

import contextlib
import itertools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from oddgrid.evaluation.page import Picture, write_page
from oddgrid.grpo.batching import Split
from oddgrid.grpo.curriculum import Curriculum
from oddgrid.grpo.programs import TrainState
from oddgrid.grpo.run import Run, assemble
from oddgrid.grpo.settings import Settings
from oddgrid.grpo.step import GrpoStep, Updates, WarmupStep
from oddgrid.grpo.summary import before_and_after, learning_curve
from oddgrid.grpo.workdir import Workdir
from oddgrid.runtime import files, terminal
from oddgrid.runtime.checkpoints import Checkpoints
from oddgrid.runtime.files import Json, PathLike
from oddgrid.runtime.metrics import Metrics
from oddgrid.runtime.placement import DataParallel
from oddgrid.runtime.threads import map_ahead
from oddgrid.vlm import VLM

_FLAT_STEPS, _FLAT_SHARE = 10, 0.95


def train(config: Any, workdir: PathLike) -> list[Json]:
    """Runs a config to its end, from the workdir's last checkpoint if it has one. Returns the metric rows."""
    settings, folder = Settings.from_config(config), Workdir.at(workdir)
    folder.check(settings)
    with files.exclusive(folder.root), contextlib.ExitStack() as stack:
        run, trainable = assemble(settings, folder, DataParallel())
        count = sum(weight.size for weight in trainable.values())
        terminal.say(f"Training {count:,} parameters of {settings.model.name}, by {run.policy.placement.describe()}.")
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(folder.checkpoints, settings.checkpoint.keep)))
        saved = checkpoints.latest()
        metrics = stack.enter_context(contextlib.closing(Metrics(folder.root, keep=saved.number if saved else 0)))
        phase, step = (
            (saved.notes["phase"], saved.notes["step"]) if saved else ("warmup" if settings.warmup.steps else "grpo", 0)
        )
        if saved:
            terminal.say(f"Resuming at step {step} of {phase}.")

        warmup, grpo = WarmupStep(run.policy, settings), GrpoStep(run.policy, settings, run.judge)
        state = (warmup if phase == "warmup" else grpo).start(trainable)
        del trainable
        if saved:
            like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state)
            del state  # Frees the devices for what is read.
            state = checkpoints.restore(saved, like)
        if phase == "warmup":
            state, step = grpo.start(_warm_up(run, warmup, state, step, metrics, checkpoints).trainable), 0
            checkpoints.save(len(metrics.rows), state, {"phase": "grpo", "step": 0})
        if step <= settings.grpo.steps:
            state = _reinforce(run, grpo, state, step, metrics, checkpoints)

        if not folder.export.exists():
            run.base.export(VLM.with_weights(run.policy.config, run.policy.frozen | state.trainable), folder.export)
        table, curve = before_and_after(metrics.rows, run.description), learning_curve(metrics.rows)
        files.write_atomically(folder.root / "curve.png", curve)
        write_page(
            folder.root / "report.html",
            f"Training {settings.model.name}",
            [table, Picture("Learning curve", curve)],
            settings=settings.to_config(),
        )
        terminal.show(table)
        return metrics.rows


def _warm_up(
    run: Run, advance: WarmupStep, state: TrainState, step: int, metrics: Metrics, checkpoints: Checkpoints
) -> TrainState:
    """Goes from one validation to the next, and takes a stretch back if it overshoots `max_accuracy`."""
    settings, saved_at = run.settings.warmup, step
    order = Curriculum.uniform(len(run.batcher.examples), (run.settings.seed, 0))
    stride, scores = settings.validate_every, run.validate(state.trainable)
    with terminal.progress("warm-up", settings.steps, step) as show:
        while stride and step < settings.steps and scores["val_accuracy"] < settings.stop_accuracy:
            trial, rows = jax.tree.map(jnp.copy, state) if settings.max_accuracy < 1 else state, []
            for now, updates in _batches(run, order, run.warmup_split, range(step, min(step + stride, settings.steps))):
                trial, losses = advance(trial, updates)
                rows.append({"step": now, "stage": "warmup", "reward": None, **losses})
                show(now + 1, f"loss {losses['loss']:.3f}  validation {scores['val_accuracy']:.1%}")
            new_scores = run.validate(trial.trainable)
            if new_scores["val_accuracy"] > settings.max_accuracy:
                stride //= 2
                continue
            metrics.write(rows[0] | scores, *rows[1:])
            state, step, scores, stride = trial, step + len(rows), new_scores, settings.validate_every
            if step - saved_at >= run.settings.checkpoint.every:
                checkpoints.save(len(metrics.rows), state, {"phase": "warmup", "step": step})
                saved_at = step
    metrics.write({"step": step, "stage": "warmup", "reward": None, **scores})
    return state


def _reinforce(
    run: Run, grpo: GrpoStep, state: TrainState, first: int, metrics: Metrics, checkpoints: Checkpoints
) -> TrainState:
    settings, seed = run.settings.grpo, (run.settings.seed, 1)
    if settings.curriculum:
        starts = [0, *(round(share * settings.steps) for share in settings.stage_starts)]
        order = Curriculum.three_stage([example.difficulty for example in run.batcher.examples], starts, seed)
    else:
        order = Curriculum.uniform(len(run.batcher.examples), seed)

    with terminal.progress("GRPO", settings.steps, first) as show:
        for step, updates in _batches(run, order, run.grpo_split, range(first, settings.steps + 1)):
            last, scores, losses = step == settings.steps, Json(), Json()
            if step % settings.validate_every == 0 or last:
                scores = (step == 0 and _validation_in(metrics.rows[-1:])) or run.validate(state.trainable)
            began = time.perf_counter()
            experience = grpo.explore(state, updates, step)
            if not last:
                state, losses = grpo.learn(state, experience)
            row = {"step": step, "stage": order.stage(step), **experience.metrics, **losses}
            row["seconds"] = round(time.perf_counter() - began, 4)
            metrics.write(row | (scores and scores | {"samples": experience.samples}))
            if last or (step + 1) % run.settings.checkpoint.every == 0:
                checkpoints.save(len(metrics.rows), state, {"phase": "grpo", "step": step + 1})
            _warn_of_trouble(metrics.rows)
            if not last:
                accuracy = _validation_in(metrics.rows)["val_accuracy"]
                sampled = f"reward {row['reward']:.3f}  accuracy {row['accuracy']:.1%}"
                show(step + 1, f"stage {row['stage']}  {sampled}  validation {accuracy:.1%}")
    return state


def _batches(run: Run, order: Curriculum, split: Split, steps: range) -> Iterator[tuple[int, Updates]]:
    """Prepares each step's input while the devices work on the step before."""

    def prepare(step: int) -> tuple[int, Updates]:
        return step, run.batcher.updates(order.batch(step, split.prompts), split)

    return map_ahead(prepare, steps, workers=1, ahead=1)


def _validation_in(rows: list[Json]) -> Json:
    """The newest validation among the rows; empty if there is none."""
    newest = next((row for row in reversed(rows) if "val_accuracy" in row), {})
    return {key: value for key, value in newest.items() if key.startswith("val_")}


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
