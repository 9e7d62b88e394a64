"""Evaluates a model, or replies made elsewhere, on a benchmark. Run the same command again to resume."""

import argparse
import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from oddgrid.cli import config_file, plans
from oddgrid.cli.command import Parser, as_command, literal, names, natural, positive
from oddgrid.cli.hosts import add_host_flags, join_hosts
from oddgrid.cli.models import add_model_flags, open_model
from oddgrid.io import files, registry, sources, terminal
from oddgrid.io.errors import UserError, require
from oddgrid.io.paths import digest

if TYPE_CHECKING:
    from oddgrid.evaluation import Benchmark


def main(arguments: Sequence[str] | None = None) -> None:
    with as_command():
        early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        early.add_argument("--bench")
        name = early.parse_known_args(arguments)[0].bench
        parser = _parser()
        entry = name and registry.find("benchmark", name)
        if hasattr(entry, "add_flags"):
            entry.add_flags(parser)
        flags, others = parser.parse_known_args(arguments)
        flags.task_keys = config_file.read_overrides(others, parser)
        require(flags.plan or not flags.estimate_only, "--estimate_only goes with --plan.")
        if flags.plan:
            plans.leave_accelerators_alone(flags)
            plans.show_evaluation_plan(flags)
        else:
            _evaluate(flags, entry)


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        description=__doc__,
        allow_abbrev=False,
        epilog="With --bench, --help also lists that benchmark's flags. An Env takes --config.task.KEY=VALUE.",
    )
    add = parser.add_argument
    add(
        "--bench",
        required=True,
        help=f"{', '.join(registry.names('benchmark'))}, or FILE.py:NAME for a benchmark or an Env of your own",
    )
    add("--data", metavar="DIR", help="a folder in the benchmark's released layout, or 'hub' to download it")
    add("--split", default="test", help="default: test")
    add("--tasks", type=names, default=[], metavar="T,..", help="only these tasks or groups")
    add("--limit", type=positive, metavar="N", help="a seeded sample, even across tasks")
    add("--seed", type=natural, default=0, help="of that sample (default: 0)")
    add("--predictions", metavar="FILE", help="score these replies, and run no model")
    add("--out", metavar="DIR", help="default: under runs/eval/, named after the settings")
    add("--data_dir", metavar="DIR", help="where prepared datasets are kept (default: TFDS's)")
    add("--calls", type=positive, default=64, metavar="N", help="to a slow reward or tool at a time (default: 64)")
    plans.add_plan_flags(add, parser)
    add_model_flags(parser)
    add_host_flags(parser)
    return parser


def _create(entry: Any, flags: argparse.Namespace) -> "Benchmark":
    """From a `BenchmarkEntry`, an `Env`, a benchmark, or a class or function that makes one, from `--data` if given."""
    from oddgrid.envs.env import create_env
    from oddgrid.evaluation.env_benchmark import as_benchmark
    from oddgrid.io.contents import CONTENTS

    is_env, keys = inspect.isclass(entry) and hasattr(entry, "load") and not hasattr(entry, "ids"), {}
    require(is_env or not flags.task_keys, f"--config.KEY is for an Env, and {flags.bench} is none.")
    if hasattr(entry, "create"):
        entry = entry.create(flags)
    elif is_env:
        entry = create_env({"name": flags.bench} | (keys := _task_keys(entry, flags)))
    elif callable(entry):
        arguments = [flags.data] if flags.data else []
        try:
            inspect.signature(entry).bind(*arguments)
        except (TypeError, ValueError) as error:
            raise UserError(f"{flags.bench} is called with --data, or else with nothing, but: {error}.") from error
        entry = entry(*arguments)
    benchmark = as_benchmark(entry, split=flags.split, limit=flags.limit, seed=flags.seed, keys=keys)
    if code := sources.digests(registry.place_named("benchmark", flags.bench)):
        benchmark.settings[CONTENTS] = benchmark.settings.get(CONTENTS, {}) | code
    return benchmark


def _task_keys(env: type, flags: argparse.Namespace) -> files.Json:
    """Those that `--model` was trained with, if that was on a class of this name; then `--data`, and the flags."""
    from oddgrid.train.workdir.models import trained_settings

    parameters, run = inspect.signature(env).parameters, trained_settings(flags.model)
    keys = dict(run.task) if run else {}
    keys = keys if keys.pop("name", "").rpartition(":")[2] == env.__name__ else {}
    if flags.data:
        taking = next((key for key in ("data", "test", "validation") if key in parameters), None)
        require(taking, f"{flags.bench} has no key data, test or validation for --data. Use --config.task.KEY=VALUE.")
        keys[str(taking)] = flags.data
    for flag, text in flags.task_keys.items():
        require(flag.startswith("task."), f"Only the keys of task can be set here, and not {flag}.")
        key = flag.removeprefix("task.")
        own = parameters.get(key)
        keys[key] = text if own and (own.annotation in (str, "str") or isinstance(own.default, str)) else literal(text)
    return keys


def _evaluate(flags: argparse.Namespace, entry: Any) -> None:
    from oddgrid.distributed import hosts
    from oddgrid.evaluation.folder import Identity
    from oddgrid.evaluation.runner import evaluate, result_tables, score_predictions
    from oddgrid.rollout.workers import Workers

    require(not (flags.model and flags.predictions), "Give --model or --predictions, not both.")
    join_hosts(flags)
    workers = Workers(flags.calls)
    benchmark = _create(entry, flags)
    terminal.say(benchmark.title)

    def folder(name: str, source: files.Json) -> str:
        stem = f"{flags.bench}-{Path(name).name}"
        return flags.out or hosts.on_lead(lambda: str(Identity.of(benchmark, source).default_folder(stem)))

    if flags.predictions:
        out = folder(flags.predictions, {"predictions": digest(benchmark.read_predictions(flags.predictions))})
        results = score_predictions(benchmark, flags.predictions, out, workers)
    else:
        model = open_model(flags)
        out = folder(model.settings["name"], {"model": model.settings})
        terminal.say(f"Model {model.settings['name']}; writing to {out}")
        results = evaluate(benchmark, model, out, workers)
    for table in result_tables(benchmark, results):
        terminal.show(table)
    terminal.say(f"\nReplies, results and report.html are in {out}.")
    require(results["failed"] < results["count"], "Every sample failed.")
