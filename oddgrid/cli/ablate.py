"""`oddgrid ablate`: the paper's five methods over several seeds, through the train and eval commands."""

import argparse
import dataclasses
import statistics
from collections.abc import Mapping, Sequence

import jax
from etils import epath

from oddgrid.cli import config_file, evaluate, train
from oddgrid.distributed import hosts
from oddgrid.evaluation import endings
from oddgrid.evaluation.comparison import Evaluation
from oddgrid.io import files, terminal
from oddgrid.report import tables
from oddgrid.report.statistics import mean_of_few
from oddgrid.train import Settings

FULL = "full method"
METHODS = {
    "plain GRPO": "grpo_plain",
    "GSPO": "gspo",
    "no distance reward": "grpo_no_distance",
    "no curriculum": "grpo_no_curriculum",
    FULL: "grpo_curriculum",
}


def ablate(flags: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """Every part resumes, so the same command goes on after a kill."""
    config = config_file.load(*config_file.locate(f"{METHODS[FULL]}:{flags.preset}"))
    config_file.override(config, overrides)
    settings = Settings.from_config(config)
    out = files.resolve(flags.out or f"runs/ablation-{settings.preset}")

    def run(name: str, folder: epath.Path, keys: Mapping[str, object]) -> Evaluation:
        given = [f"--config.{key}={value}" for key, value in {**overrides, **keys}.items()]
        train.main([f"--config={name}:{settings.preset}", f"--workdir={folder}", *given])
        batch = f"--batch_size={settings.parallel.validation_batch}"
        limits = [f"--max_tokens={settings.grpo.max_reply_tokens}", *[f"--limit={flags.limit}"] * bool(flags.limit)]
        evaluate.main(["--bench=oddgrid", f"--model={folder}", f"--out={folder}-test", batch, *limits])
        jax.clear_caches()  # Or the programs of so many runs use up the memory mappings that a process may have.
        return Evaluation.read(f"{folder}-test")

    found: dict[str, list[Evaluation]] = {name: [] for name in ["base model", *METHODS]}
    for seed in flags.seeds:
        # The warm-up runs once for each seed, and all five methods start from its export.
        base = out / f"seed{seed}" / "base"
        found["base model"].append(run(METHODS[FULL], base, {"seed": seed, "grpo.steps": 0}))
        for method, name in METHODS.items():
            keys = {"seed": seed, "model.name": base / "export", "warmup.steps": 0}
            if method == FULL and "objective.name" not in overrides:  # The paper's, also where a preset has another.
                keys["objective.name"] = "grpo"
            found[method].append(run(name, base.parent / name, keys))

    table = _table(found, flags.seeds, settings.grpo.steps)
    if settings.grpo.updates == 1:
        note = (
            "With grpo.updates=1 every ratio is 1, so GSPO differs from plain GRPO only in how it weighs reply lengths."
        )
        table = dataclasses.replace(table, notes=[*table.notes, note])
    terminal.show(table)
    if hosts.is_lead():
        for suffix, write in tables.FORMATS.items():
            files.write_atomically(out / f"seeds-{'-'.join(map(str, flags.seeds))}.{suffix}", write(table))


def _table(found: Mapping[str, Sequence[Evaluation]], seeds: Sequence[int], steps: int) -> terminal.Table:
    scores = {name: [run.results["overall"] for run in runs] for name, runs in found.items()}
    rows = []
    for name, own in scores.items():
        gaps = [score - full for score, full in zip(own, scores[FULL], strict=True)]
        gap = [f"{100 * statistics.fmean(gaps):+.1f}", mean_of_few(gaps).span("+") if len(gaps) > 1 else ""]
        shares = [f"{100 * score:.1f}" for score in [*own, statistics.fmean(own)]]
        cut_short = endings.count([row for run in found[name] for row in run.rows.values()])
        rows.append([name, *shares, *(gap if name != FULL else ["", ""]), *endings.cells(cut_short)])
    results = found[FULL][0].results
    return terminal.Table(
        f"Accuracy (%) after {steps} steps, on {results['count']} images: {results['title']}",
        [
            "method",
            *(f"seed {seed}" for seed in seeds),
            "mean",
            "less the full method",
            "95% interval",
            *endings.COLUMNS,
        ],
        rows,
        ["The interval is Student's, over the seeds' paired differences.", endings.LEGEND],
    )
