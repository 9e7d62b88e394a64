"""Evaluates a benchmark into a folder. Run again, it goes on where it stopped."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from etils import epath

from oddgrid.distributed import hosts
from oddgrid.evaluation import endings
from oddgrid.evaluation.benchmark import Benchmark
from oddgrid.evaluation.folder import FORMAT_VERSION, SAMPLES, Identity, has_earlier_scores
from oddgrid.evaluation.simple import SimpleBenchmark, as_benchmark
from oddgrid.io import files, terminal
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.journal import Journal, read_journal
from oddgrid.io.paths import PathLike, digest
from oddgrid.io.threads import in_groups
from oddgrid.report.page import write_page
from oddgrid.rollout.driver import stream_episodes
from oddgrid.rollout.episodes import Outcome, stored_observation, stored_trace
from oddgrid.rollout.models import Model

NO_PREDICTION = "no prediction"

_HOST_SAMPLES = re.compile(rf"\.[0-9]+\.{re.escape(SAMPLES)}")  # The journal of a host other than the lead.


def evaluate(benchmark: Benchmark | SimpleBenchmark, model: Model, out: PathLike) -> Json:
    """Asks the model every question that the folder has no answer to, and returns the results."""
    benchmark = as_benchmark(benchmark)

    def ask(done: set[str], failed: set[str]) -> Iterator[list[Outcome]]:
        batches = in_groups(hosts.share(benchmark.ids), model.batch_size)
        # Retries come last and apart, since a batch that is refused again stops the run.
        for wanted in (set(benchmark.ids) - done - failed, failed):
            if own := list(filter(None, ([id for id in batch if id in wanted] for batch in batches))):
                for episodes in benchmark.episodes(own):
                    yield from ([outcome] for _, outcome in stream_episodes(episodes, model))

    return _run(benchmark, {"model": model.settings}, ask, out, model)


def score_predictions(benchmark: Benchmark | SimpleBenchmark, path: PathLike, out: PathLike) -> Json:
    """Scores replies that were made elsewhere. A sample without one scores 0."""
    benchmark = as_benchmark(benchmark)
    replies = benchmark.read_predictions(path)
    require(replies, f"{path} holds no predictions.")

    def outcome(id: str) -> Outcome:
        error = (
            NO_PREDICTION
            if id not in replies
            else "the prediction is of a failed call"
            if replies[id] is None
            else None
        )
        return Outcome(id, replies.get(id), error=error)

    def look_up(done: set[str], _: set[str]) -> Iterator[list[Outcome]]:
        for batch in in_groups([id for id in hosts.share(benchmark.ids) if id not in done], 64):
            yield list(map(outcome, batch))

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
    outcomes: Callable[[set[str], set[str]], Iterable[list[Outcome]]],  # From the ids that are done, and that failed.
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
                for batch in outcomes(done, failed):
                    journal.extend([_row(benchmark, outcome) for outcome in batch])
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
    return row if row.get("error") else row | benchmark.score(Outcome(row["id"], response))


def _row(benchmark: Benchmark, outcome: Outcome) -> Json:
    row = {"id": outcome.id, "response": outcome.response, **benchmark.score(outcome)}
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
