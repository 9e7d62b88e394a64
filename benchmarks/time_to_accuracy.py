"""Trains one warmed-up tiny model with TRL and with us, and compares the curves and the time to 80%.

    python benchmarks/time_to_accuracy.py [--seeds 0 1 2] [--steps=400] [--out=runs/time_to_accuracy]

Both sides have the `cpu` preset's grids and reward, Muon at a constant rate, and no curriculum. Each validates
greedily with its own decoder. The clock starts before the data and the model are loaded, and counts validation and all
of our compilation, for which there is no cache. Run nothing else meanwhile. A run that has finished is not repeated.
"""

import argparse
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from oddgrid.distributed import process
from oddgrid.io import files, terminal
from oddgrid.io.files import Json
from oddgrid.io.threads import in_groups

_GOAL, _EVERY = 0.8, 25  # The accuracy, and the steps between validations.


def _config(seed: int, steps: int, base: Path | None, method: str = "grpo") -> Any:
    """Without a base, the warm-up that makes one."""
    from oddgrid.configs.grpo_curriculum import get_config

    config: Any = get_config("cpu", curriculum=False, objective=method)
    config.seed, config.grpo.steps = seed, steps
    if base:
        config.model.name, config.warmup.steps = str(base), 0
        config.optimizer.update(weight_decay=0.0)  # TRL spares some weights the decay, and we spare none.
        config.grpo.update(prompts=16, learning_rate=5e-4, schedule="constant", validate_every=_EVERY)
        config.parallel.update(micro_batch=16)
    return config


def _ours(config: Any) -> Json:
    import jax

    from oddgrid.train import train

    jax.clear_caches()
    curve, began = [], time.perf_counter()

    def note(row: Json) -> None:
        if "val_accuracy" in row:  # The row is written after the step that follows the validation.
            curve.append([time.perf_counter() - began - row.get("seconds", 0), row["val_accuracy"]])

    with tempfile.TemporaryDirectory() as folder:
        rows = train(config, folder, note)
    return {"curve": curve, "step_seconds": statistics.median(row["seconds"] for row in rows if "seconds" in row)}


def _trl(config: Any) -> Json:
    import their_step
    import transformers
    import trl

    from oddgrid.bench.task import OddGridTask
    from oddgrid.envs import grade
    from oddgrid.rollout import Outcome
    from oddgrid.train import Example, Settings
    from oddgrid.vlm.pretrained import peek_config

    curve, began, settings = [], time.perf_counter(), Settings.from_config(config)
    task = OddGridTask(**{key: value for key, value in settings.task.items() if key != "name"})
    data, processor = task.load(), their_step.ImagesOnly.of(config.model.name)
    never = {"suppress_tokens": list(peek_config(config.model.name).placeholders)}  # As in our sampler.

    def chat(example: Example) -> list[Json]:
        content = [{"type": "image", "image": example.images[0]()}, {"type": "text", "text": example.prompt}]
        return [{"role": "user", "content": content}]

    def reward(completions: Sequence[Any], index: Sequence[int], **_: Any) -> list[float]:
        pairs = zip(index, completions, strict=True)
        return [grade(task, data.train[n], [Outcome("", reply[0]["content"])]).rewards.item() for n, reply in pairs]

    def scores(examples: Sequence[Example]) -> list[float]:
        chats = list(map(chat, examples))
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
        images = [own[0]["content"][0]["image"] for own in chats]
        inputs = processor(text=texts, images=images, padding=True, return_tensors="pt").to(trainer.model.device)
        out = trainer.model.generate(**inputs, max_new_tokens=settings.grpo.max_reply_tokens, do_sample=False, **never)
        replies = processor.batch_decode(out[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        return [task.accuracy(example, Outcome("", reply)) for example, reply in zip(examples, replies, strict=True)]

    class Validation(transformers.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:
            if state.global_step % _EVERY == 0:
                batches = in_groups(data.validation, 64)
                accuracy = statistics.fmean(score for batch in batches for score in scores(batch))
                curve.append([time.perf_counter() - began, accuracy])

        on_train_begin = on_step_end

    def row(index: int) -> Json:
        example = data.train[index]
        return {"prompt": [{"role": "user", "content": example.prompt}], "image": example.images[0]()}

    with tempfile.TemporaryDirectory() as folder:
        trainer = trl.GRPOTrainer(
            config.model.name,
            reward,
            their_step.config_like(settings, folder, generation_kwargs=never),
            their_step.rows_of(len(data.train), row),
            processing_class=processor,
            callbacks=[clock := their_step.Clock(), Validation()],
        )
        trainer.optimizer = their_step.Muon(trainer.model, settings)
        trainer.train()
    return {"curve": curve, "step_seconds": statistics.median(clock.seconds)}


def _stored(path: Path, run: Callable[[], Json]) -> Json:
    if not path.exists():
        files.write_json(path, run())
    return files.read_object(path)


def _tables(found: dict[str, list[Json]], seeds: Sequence[int]) -> list[terminal.Table]:
    def spread(points: Sequence[Sequence[float]]) -> str:
        each = [100 * accuracy for _, accuracy in points]
        return f"{statistics.fmean(each):.1f} ({min(each):.1f} to {max(each):.1f})"

    def reached(run: Json) -> str:
        points = (
            f"{seconds:.0f} s, step {n * _EVERY}" for n, (seconds, own) in enumerate(run["curve"]) if own >= _GOAL
        )
        return next(points, "not reached")

    by_step = zip(*(zip(*(run["curve"] for run in runs), strict=True) for runs in found.values()), strict=True)
    curves = [[str(n * _EVERY), *map(spread, sides)] for n, sides in enumerate(by_step)]
    times = [
        [name, *map(reached, runs), f"{statistics.fmean(run['step_seconds'] for run in runs):.3f}"]
        for name, runs in found.items()
    ]
    return [
        terminal.Table("Validation accuracy (%): the seeds' mean and range", ["step", *found], curves),
        terminal.Table(f"Time to {_GOAL:.0%}", ["", *(f"seed {seed}" for seed in seeds), "median step (s)"], times),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--out", type=Path, default=Path("runs/time_to_accuracy"))
    flags = parser.parse_args()
    if flags.steps < 1 or flags.steps % _EVERY:
        parser.error(f"--steps must be a multiple of {_EVERY}")
    process.configure()  # Its allocator serves both sides.
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"

    from oddgrid.train import train

    out, found = flags.out.resolve(), dict[str, list[Json]]()
    train(_config(0, 0, None), out / "warmup")
    for seed in flags.seeds:
        for name, side in {"grpo": _ours, "exact": _ours, "TRL": _trl}.items():
            config = _config(seed, flags.steps, out / "warmup" / "export", "exact" if name == "exact" else "grpo")
            run = _stored(out / f"{name}-{flags.steps}-seed{seed}.json", functools.partial(side, config))
            found.setdefault(name, []).append(run)
    for table in _tables(found, flags.seeds):
        terminal.show(table)


if __name__ == "__main__":
    main()
