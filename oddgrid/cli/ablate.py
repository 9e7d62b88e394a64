"""`oddgrid ablate`: the paper's five methods, or the values of one key, over several seeds."""

import argparse
import collections
import copy
import dataclasses
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from etils import epath

from oddgrid.bench import OddGridTask
from oddgrid.cli import config_file, evaluate, train
from oddgrid.distributed import hosts
from oddgrid.evaluation import endings
from oddgrid.evaluation.comparison import Evaluation
from oddgrid.io import files, terminal
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.paths import digest
from oddgrid.report import tables
from oddgrid.report.statistics import mean_of_few
from oddgrid.train import Settings
from oddgrid.train.run import batch_splits
from oddgrid.train.settings import GrpoSettings

FULL = "full method"
METHODS = {
    "plain GRPO": "grpo_plain",
    "GSPO": "gspo",
    "no distance reward": "grpo_no_distance",
    "no curriculum": "grpo_no_curriculum",
    FULL: "grpo_curriculum",
}
_CONTROLS = {"exact method": "exact", "SFT": "sft"}
_BASE = "base model"
# Keys that the warm-up does not depend on, so that runs which differ in one can share it.
_AFTER_WARMUP = (
    *("objective.", "task.reward", "task.sigma", "task.beta", "task.format_weight"),
    *(f"grpo.{field.name}" for field in dataclasses.fields(GrpoSettings) if not field.name.startswith("max_")),
)


class _Row(NamedTuple):
    title: str
    config: str
    folder: str
    keys: dict[str, str]


def ablate(flags: argparse.Namespace, overrides: Mapping[str, str]) -> None:
    """Trains and tests each row of the table. If it is interrupted, the same command resumes it."""
    config = config_file.load(*config_file.locate(f"{METHODS[FULL]}:{flags.preset}"))
    config_file.override(config, overrides)
    settings = Settings.from_config(config)
    out = files.resolve(flags.out or f"runs/ablation-{settings.preset}")
    require(
        not (flags.sweep and flags.controls),
        "--controls adds rows to the five methods' table, so it cannot go with --sweep.",
    )
    rows = _sweep(flags.sweep, config) if flags.sweep else _methods(overrides, flags.controls)
    shares_warmup = all(key.startswith(_AFTER_WARMUP) for row in rows for key in row.keys)

    def run(name: str, folder: epath.Path, keys: Mapping[str, object]) -> Evaluation:
        given = [f"--config.{key}={value}" for key, value in {**overrides, **keys}.items()]
        train.main([f"--config={name}:{settings.preset}", f"--workdir={folder}", *given])
        longest = keys.get("grpo.max_reply_tokens", settings.grpo.max_reply_tokens)
        limits = [f"--max_tokens={longest}", *[f"--limit={flags.limit}"] * bool(flags.limit)]
        evaluate.main(["--bench=oddgrid", f"--model={folder}", f"--out={folder}-test", *limits])
        jax.clear_caches()  # Or the programs of so many runs use up the memory mappings that a process may have.
        return Evaluation.read(f"{folder}-test")

    found = collections.defaultdict(list)
    for seed in flags.seeds:
        base, start = out / f"seed{seed}" / "base", dict[str, object](seed=seed)
        if shares_warmup:  # It runs once for each seed, and every row starts from its export.
            found[_BASE].append(run(METHODS[FULL], base, start | {"grpo.steps": 0}))
            start |= {"model.name": base / "export", "warmup.steps": 0}
        for row in rows:
            found[row.title].append(run(row.config, base.parent / row.folder, start | row.keys))

    steps = "" if "grpo.steps" in rows[0].keys else f" after {settings.grpo.steps} steps"
    table = _table(found, flags.seeds, steps, rows[0].title if flags.sweep else FULL)
    if settings.grpo.updates == 1 and not flags.sweep:
        note = (
            "With grpo.updates=1 every ratio is 1, so GSPO differs from plain GRPO only in how it weighs reply lengths."
        )
        table = dataclasses.replace(table, notes=[*table.notes, note])
    terminal.show(table)
    if hosts.is_lead():
        name = ["seeds", *map(str, flags.seeds), *["controls"] * flags.controls]
        name += [digest(flags.sweep)[:6]] if flags.sweep else []
        tables.save(table, out, "-".join(name))


def _methods(overrides: Mapping[str, str], has_controls: bool) -> list[_Row]:
    papers = {"objective.name": overrides.get("objective.name", "grpo")}  # Also where a preset has another method.
    rows = [_Row(title, name, name, papers if title == FULL else {}) for title, name in METHODS.items()]
    controls = [_Row(title, METHODS[FULL], name, {"objective.name": name}) for title, name in _CONTROLS.items()]
    return rows + controls * has_controls


def _sweep(text: str, config: Json) -> list[_Row]:
    """Bad settings are refused before any is trained. A comma within brackets is part of its value."""
    key, _, listed = text.removeprefix("config.").partition("=")
    values = list(dict.fromkeys(filter(None, map(str.strip, re.split(r",(?![^(\[]*[)\]])", listed)))))
    require(len(values) > 1, f"--sweep needs a key and two values or more, as in task.sigma=0.1,0.25, not {text!r}.")
    require(key != "seed", "Seeds are given by --seeds.")
    for value in values:
        config_file.override(changed := copy.deepcopy(config), {key: value})
        batch_splits(settings := Settings.from_config(changed), jax.device_count())
        OddGridTask(**{name: own for name, own in settings.task.items() if name != "name"})
    return [_Row(f"{key}={value}", METHODS[FULL], f"{key}-{digest(value)[:6]}", {key: value}) for value in values]


def _table(
    found: Mapping[str, Sequence[Evaluation]], seeds: Sequence[int], steps: str, baseline: str
) -> terminal.Table:
    scores = {name: [run.results["overall"] for run in runs] for name, runs in found.items()}
    rows = []
    for name, own in scores.items():
        gaps = [score - full for score, full in zip(own, scores[baseline], strict=True)]
        gap = [f"{100 * statistics.fmean(gaps):+.1f}", mean_of_few(gaps).span("+") if len(gaps) > 1 else ""]
        shares = [f"{100 * score:.1f}" for score in [*own, statistics.fmean(own)]]
        cut_short = endings.count([row for run in found[name] for row in run.rows.values()])
        rows.append([name, *shares, *(gap if name != baseline else ["", ""]), *endings.cells(cut_short)])
    results, notes = (
        found[baseline][0].results,
        ["The interval is Student's t interval of the differences, paired by seed."],
    )
    notes += ["One seed gives no interval."] * (len(seeds) == 1)
    test = results["settings"]["benchmark"]
    if others := [name for name, runs in found.items() if runs[0].results["settings"]["benchmark"] != test]:
        notes.append(
            f"The test set or its wording differs for {', '.join(others)}, so a gap is not from training alone."
        )
    return terminal.Table(
        f"Accuracy (%){steps}, on {results['count']} images: {results['title']}",
        [
            "method",
            *(f"seed {seed}" for seed in seeds),
            "mean",
            f"gain over the {FULL}" if baseline == FULL else f"gain over {baseline}",
            "95% interval",
            *endings.COLUMNS,
        ],
        rows,
        [*notes, endings.LEGEND],
    )
