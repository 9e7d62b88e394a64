"""`eval.py --bench=uhr_micro`."""

import argparse
from typing import TYPE_CHECKING

from map_agent.cli.flags import add_agent_flags, apply_pixel_limits, choose_agent, trained_task
from oddgrid.cli.command import names
from oddgrid.io.registry import BenchmarkEntry
from oddgrid.io.templates import read_template

if TYPE_CHECKING:
    from map_agent.uhr_micro.benchmark import UhrMicroBenchmark


def _add_flags(parser: argparse.ArgumentParser) -> None:
    add_agent_flags(parser)
    add = parser.add_argument_group("uhr_micro").add_argument
    protocols = ["base1000", "base100", "base1", "absolute_source", "absolute_model_input"]
    add("--protocol", choices=protocols, default="base1000", help="the replies' coordinates (default: base1000)")
    add("--prompt", metavar="FILE", help="a template for --agent=direct, with {question}, {rules} and {coordinates}")
    add("--sam", default="auto", help="a SAM 2 checkpoint, or none (default: the official one, if it can be loaded)")
    add("--group_by", type=names, default=[], metavar="FIELD,..", help="also break the scores down by these fields")
    add("--swap_crops", action="store_true", help="a control: show another place in each crop's stead")
    add("--blind", action="store_true", help="a control: show plain grey in every picture's stead")
    add("--oracle_crops", action="store_true", help="a control: MAP's views go to the true targets")
    add("--manifests", metavar="DIR", help="where <Split>.jsonl is, if not with the data")
    add("--run_id", default="oddgrid", help="for the export in the official form")
    add("--registry_id", help="the model's id in the official registry, for that export")


def _create(flags: argparse.Namespace) -> "UhrMicroBenchmark":
    from map_agent.building import synthetic
    from map_agent.questions.dataset import has_split
    from map_agent.questions.tasks import TASKS
    from map_agent.uhr_micro.agents import Agent
    from map_agent.uhr_micro.benchmark import UhrMicroBenchmark
    from map_agent.uhr_micro.builder import load_dataset
    from map_agent.uhr_micro.prompt import FIELDS

    apply_pixel_limits(flags)
    agent = Agent("direct") if flags.predictions else choose_agent(flags)
    data, split, bands = flags.data, flags.split, flags.bands
    if not data and (task := trained_task(flags)):
        data, bands = str(task.folder()), bands or task.bands
        split = "Validation" if split.lower() == "test" and not has_split(data, split) else split
    dataset = load_dataset(data, split, flags.manifests, flags.data_dir)
    # A first try should take minutes on a laptop, so it asks one question of each task.
    first_try = not (flags.data or flags.predictions) and dataset.description == synthetic.DESCRIPTION
    return UhrMicroBenchmark(
        dataset,
        agent=agent.name,
        budget=flags.budget,
        template=flags.prompt and read_template(flags.prompt, FIELDS),
        tasks=flags.tasks,
        limit=flags.limit or (len(TASKS) if first_try else None),
        seed=flags.seed,
        protocol=flags.protocol,
        sam=None if flags.sam.lower() == "none" else flags.sam,
        bands=bands,
        group_by=flags.group_by,
        run_id=flags.run_id,
        registry_id=flags.registry_id,
        zoom=agent.zoom,
        sweep=agent.sweep,
        ablation=agent.ablation,
        oracle_crops=flags.oracle_crops,
        swap_crops=flags.swap_crops,
        blind=flags.blind,
    )


UHR_MICRO = BenchmarkEntry(_create, _add_flags)
