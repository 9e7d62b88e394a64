"""Evaluates a benchmark into a folder. Run again, it goes on where it stopped."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from oddgrid.distributed import hosts
from oddgrid.envs import Group, grade, play
from oddgrid.envs.playing import start_grading
from oddgrid.evaluation import endings
from oddgrid.evaluation.benchmark import Benchmark
from oddgrid.evaluation.env_benchmark import as_benchmark
from oddgrid.evaluation.folder import FORMAT_VERSION, SAMPLES, Identity, has_earlier_scores
from oddgrid.io import files, terminal
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.journal import Journal, read_journal
from oddgrid.io.paths import PathLike, digest
from oddgrid.io.threads import in_groups
from oddgrid.report.page import write_page
from oddgrid.rollout.episodes import Outcome, stored_observation, stored_trace
from oddgrid.rollout.models import Model
from oddgrid.rollout.workers import Workers

NO_PREDICTION = "no prediction"

_HOST_SAMPLES = re.compile(rf"\.[0-9]+\.{re.escape(SAMPLES)}")  # The journal of a host other than the lead.


def evaluate(benchmark: Any, model: Model, out: PathLike, workers: Workers = Workers()) -> Json:
    """Asks the model every question that the folder has no answer to, and returns the results.

    `benchmark` is a `Benchmark`, or an `Env`, whose test examples are taken, or else its validation examples.
    """
    benchmark = as_benchmark(benchmark)

    def ask(done: set[str], failed: set[str]) -> Iterator[list[Json]]:
        # Retries come last and apart, since a batch that is refused again stops the run.
        for wanted in (set(benchmark.ids) - done - failed, failed):
            if own := [id for id in hosts.share(benchmark.ids) if id in wanted]:
                for ids in benchmark.parts(own):
                    yield from _answered(benchmark, ids, model, workers)

    return _run(benchmark, {"model": model.settings}, ask, out, model)


def _answered(benchmark: Benchmark, ids: Sequence[str], model: Model, workers: Workers) -> Iterator[list[Json]]:
    """The rows of each example's samples, as they are graded."""
    samples = [list(own) for _, own in itertools.groupby(ids, lambda id: benchmark.example(id).id)]
    asked = ((benchmark.example(own[0]), list(map(benchmark.sampling, own))) for own in samples)
    for number, group in play(benchmark.env, asked, model, workers):
        yield [_row(benchmark, id, one) for id, one in zip(samples[number], group.singles(), strict=True)]


def score_predictions(benchmark: Any, path: PathLike, out: PathLike, workers: Workers = Workers()) -> Json:
    """Scores replies that were made elsewhere. A sample without one scores 0."""
    benchmark = as_benchmark(benchmark)
    replies = benchmark.read_predictions(path)
    require(replies, f"{path} holds no predictions.")

    def outcome(id: str) -> Outcome:
        if replies.get(id) is not None:
            return Outcome(id, replies[id])
        return Outcome(id, None, error="the prediction is of a failed call" if id in replies else NO_PREDICTION)

    def look_up(done: set[str], _: set[str]) -> Iterator[list[Json]]:
        for ids in in_groups([id for id in hosts.share(benchmark.ids) if id not in done], workers.limit):
            started = {id: start_grading(benchmark.env, benchmark.example(id), [outcome(id)], workers) for id in ids}
            yield [_row(benchmark, id, pending.combine()) for id, pending in started.items()]

    return _run(benchmark, {"predictions": digest(replies)}, look_up, out)


def result_tables(benchmark: Benchmark, results: Json) -> list[terminal.Table]:
    """The benchmark's tables, with a word on any replies that were cut short and any samples that failed."""
    first, *others = benchmark.tables(results)
    notes = [f"{count} of {results['count']} failed and score 0: {why}" for why, count in results["errors"].items()]
    if len(notes) > 5:
        notes[5:] = [f"{results['failed']} failed in all; samples.jsonl has each cause."]
    if notes and "model" in results["settings"]:
        notes.append("Run the same command again to retry them.")
    if name := results["settings"].get("model", {}).get("name"):
        notes.append(f"The model is {name}.")
    return [dataclasses.replace(first, notes=[*first.notes, *endings.notes(results), *notes]), *others]


def _run(
    benchmark: Benchmark,
    source: Json,
    new_rows: Callable[[set[str], set[str]], Iterable[list[Json]]],  # From the ids that are done, and that failed.
    folder: PathLike,
    model: Model | None = None,
) -> Json:
    """Each host answers its own stretch of the questions, into a journal of its own, and the lead merges those."""
    out, identity = files.resolve(folder), hosts.together(lambda: Identity.of(benchmark, source))
    settings = identity.settings

    def answer(done: set[str], failed: set[str]) -> None:
        if hosts.is_lead():
            journal = Journal(out / SAMPLES, read_journal(out / SAMPLES))
        else:
            journal = Journal(out / f".{hosts.index()}.{SAMPLES}")
        own = hosts.share(benchmark.ids)
        count = len(done.intersection(own))
        try:
            with terminal.progress("evaluating", len(own), count) as advance:
                for batch in new_rows(done, failed):
                    journal.extend(batch)
                    advance(min(count := count + len(batch), len(own)))
        finally:
            journal.flush()

    def begin() -> dict[str, bool]:
        identity.check(out)
        if not has_earlier_scores(out):
            identity.write(out)
        rows = _merge(out, benchmark.ids)
        if has_earlier_scores(out):
            terminal.warn(
                f"{out} is from an earlier release, which kept no digests of your code or of whole images. Its replies "
                "are scored again. If you have edited an agent or an image since, choose another --out."
            )
            files.write_atomically(out / SAMPLES, files.json_lines(rows := [_scored_again(benchmark, r) for r in rows]))
            identity.write(out)
        if reused := sum(not row.get("error") for row in rows):
            terminal.say(f"Reusing {reused:,} of the {len(benchmark.ids):,} replies from {out}.")
        return {row["id"]: bool(row.get("error")) for row in rows}

    with hosts.shared_folder(out):
        require(len(set(hosts.gather(digest(settings)))) == 1, "The hosts differ in their data, model or flags.")
        hosts.together(lambda: benchmark.ids)
        has_failed = hosts.on_lead(begin)
        failed = {id for id in has_failed if has_failed[id]}
        hosts.together(lambda: answer(has_failed.keys() - failed, failed))
        return hosts.on_lead(lambda: _finish(benchmark, out, settings, model))


def _merge(out: epath.Path, ids: Sequence[str]) -> list[Json]:
    """Puts the rows of all journals into `samples.jsonl`, in order. A retry replaces the row that failed."""
    others = [path for path in out.iterdir() if _HOST_SAMPLES.fullmatch(path.name)]
    found = {row["id"]: row for path in [out / SAMPLES, *others] for row in read_journal(path)}
    rows = [found[id] for id in ids if id in found]
    files.write_atomically(out / SAMPLES, files.json_lines(rows))
    for path in others:
        path.unlink()
    return rows


def _finish(benchmark: Benchmark, out: epath.Path, settings: Json, model: Model | None) -> Json:
    rows = _merge(out, benchmark.ids)
    missing = len(benchmark.ids) - len(rows)
    require(not missing, f"{missing} answers of other hosts are not visible in {out}. Run the same command again.")
    results = _results(benchmark, rows, settings)
    for name, content in benchmark.exports(rows, results).items():
        files.write_atomically(out / name, content)
    files.write_json(out / "results.json", results)
    sections = [*result_tables(benchmark, results), *benchmark.sections(rows, model)]
    write_page(out / "report.html", benchmark.title, sections, settings=settings)
    return results


def _scored_again(benchmark: Benchmark, row: Json) -> Json:
    last = [stored_observation(turn) for turn in row.get("trace", ())[-1:] if turn["reply"] == row["response"]]
    response = last[0] if last and isinstance(last[0], str) else row["response"]  # It says if it was cut off.
    if row.get("error"):
        return row
    graded = grade(benchmark.env, benchmark.example(row["id"]), [Outcome(row["id"], response)])
    return row | benchmark.score(graded)


def _row(benchmark: Benchmark, id: str, graded: Group) -> Json:
    (outcome,) = graded.outcomes
    row = {"id": id, "response": outcome.response, **benchmark.score(graded)}
    if outcome.error:
        row["error"] = outcome.error
    if outcome.turns:
        row["trace"] = stored_trace(outcome)
    return row


def _results(benchmark: Benchmark, rows: Sequence[Json], settings: Json) -> Json:
    errors = [row["error"] for row in rows if row.get("error")]
    return {
        "format_version": FORMAT_VERSION,
        "title": benchmark.title,
        "count": len(rows),
        **benchmark.summarise(rows),
        **endings.count(rows),
        "refused_fields": endings.refused_fields(rows),
        "failed": len(errors),
        "errors": dict(collections.Counter(errors)),
        "settings": settings,
    }
