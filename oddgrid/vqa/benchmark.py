"""A user's data, or a public table of questions, for the evaluation runner."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from oddgrid import reading
from oddgrid.envs import Example, Group
from oddgrid.evaluation import endings
from oddgrid.evaluation.benchmark import Benchmark, even_sample
from oddgrid.io.contents import CONTENTS
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.paths import digest
from oddgrid.io.terminal import Table
from oddgrid.report.page import Card, Gallery, Section, thumbnails
from oddgrid.report.statistics import Estimate, mean
from oddgrid.rollout import Model, Sampling
from oddgrid.vlm.messages import transcript
from oddgrid.vqa.columns import Columns
from oddgrid.vqa.env import StartAgent, VqaEnv, suits_agent
from oddgrid.vqa.records import Record, read_records
from oddgrid.vqa.rewards import AUTO, Rewards
from oddgrid.vqa.sources import Source, find

_USUAL_GROUP = "category"
_PICTURED, _PICTURED_PIXELS = 60, 1_000_000_000


class VqaBenchmark(Benchmark):
    def __init__(
        self,
        data: str | Path | Sequence[Record],
        split: str = "test",
        *,
        columns: Columns = Columns(),  # noqa: B008
        reward: str = AUTO,
        group_by: Sequence[str] = (),
        groups: Sequence[str] = (),
        limit: int | None = None,
        seed: int = 0,
        samples: int = 1,
        sampling: Sampling | None = None,
        max_tokens: int = 1024,
        agent: tuple[StartAgent, Json] | None = None,
        trained_on: Sequence[Source] = (),
    ) -> None:
        """`groups` keeps only those values of the first `group_by`. `agent` comes with its settings."""
        require(samples == 1 or sampling, "Several samples of a greedy reply would be equal. Set --temperature.")
        self._rewards, self._agent, self._sampling = Rewards(reward), agent, sampling
        self.env = VqaEnv({"": self._rewards}, max_tokens, agent[0] if agent else None)
        data = str(data) if isinstance(data, Path) else data
        source = find(data, split) if isinstance(data, str) else None
        records = read_records(source, columns) if source else [r for r in data if isinstance(r, Record)]
        self._rewards.check(records)
        self._group_by = list(group_by) or [_USUAL_GROUP] * all(_USUAL_GROUP in one.fields for one in records)
        labels = {record.id: {name: str(record.column(name)) for name in self._group_by} for record in records}
        self._labels, self._samples = labels, samples
        wanted = [r for r in records if not groups or self._group(r).lower() in map(str.lower, groups)]
        require(
            wanted, f"The data has no records in {', '.join(groups)}. --tasks names values of the first --group_by."
        )
        chosen = even_sample(wanted, self._group, limit, seed)
        self._records = {r.id + f"#{n}" * (samples > 1): r for r in chosen for n in range(1, samples + 1)}
        self.ids, self.title = list(self._records), source.title if source else "Your records"
        contents = [(r.id, transcript(r.messages), r.target, r.sizes, r.sampled_digests) for r in records]
        self._is_seen = bool(source and any(map(source.is_same, trained_on)))
        self.settings: Json = {
            "name": "vqa",
            "data": digest(contents),
            "reward": reward,
            "reward_source": self._rewards.fingerprint(),
            "groups": list(groups),
            "group_by": self._group_by,
            "limit": limit,
            "seed": seed,
            "samples": samples,
            "sampling": sampling and dataclasses.asdict(sampling),
            "max_tokens": max_tokens,
            **(agent[1] if agent else {"agent": "direct"}),
        }
        code = self.settings.get(CONTENTS, {}) | self._rewards.contents(records)
        self.settings[CONTENTS] = code | {"reader": reading.VERSION}

    def _group(self, record: Record) -> str:
        return next(iter(self._labels[record.id].values()), "")

    def example(self, id: str) -> Example:
        return self._records[id].example()

    def sampling(self, id: str) -> Sampling | None:
        return self._sampling and dataclasses.replace(self._sampling, seed=int(digest([self._sampling.seed, id]), 16))

    def score(self, graded: Group) -> Json:
        record: Record = graded.example.answer
        return {
            "score": graded.rewards.item(),
            "accuracy_score": graded.accuracies.item(),
            "parts": {name: part.item() for name, part in graded.parts.items()},
            "record_id": record.id,
            "group": self._group(record),
            "question": record.question,
            "answer": record.target,
        }

    def summarise(self, rows: Sequence[Json]) -> Json:
        def by(name: str) -> Json:
            groups = collections.defaultdict(list)
            for row in rows:
                groups[self._labels[row["record_id"]][name]].append(row)
            return {value: self._figures(own) for value, own in sorted(groups.items())}

        total, breakdowns = self._figures(rows), {name: by(name) for name in self._group_by}
        names = dict.fromkeys(name for row in rows for name in row["parts"])
        answers = collections.Counter(row["answer"] for row in rows)
        return {
            "overall": total.pop("score"),
            "auto": self._rewards.chosen,
            **{key: value for key, value in total.items() if key != "count"},
            "parts": {name: statistics.fmean(row["parts"].get(name, 0) for row in rows) for name in names},
            "commonest_answer": answers.most_common(1)[0][1] / len(rows) if any(answers) else None,
            "groups": next(iter(breakdowns.values()), {}),
            "group_by": breakdowns,
        }

    def _figures(self, rows: Sequence[Json]) -> Json:
        """A record's samples are averaged first, since they are not independent."""
        by_record = collections.defaultdict(list)
        for row in rows:
            by_record[row["record_id"]].append(row)
        score, *interval = mean([statistics.fmean(row["score"] for row in own) for own in by_record.values()])
        right = [sum(row["accuracy_score"] >= 0.5 for row in own) for own in by_record.values()]
        n, ks = self._samples, sorted({*(2**power for power in range(self._samples.bit_length())), self._samples})
        pass_at = {str(k): statistics.fmean(1 - math.comb(n - c, k) / math.comb(n, k) for c in right) for k in ks}
        return {
            "count": len(rows),
            "records": len(by_record),
            "score": score,
            "interval": interval,
            "accuracy": statistics.fmean(row["accuracy_score"] for row in rows),
            "pass_at": pass_at if n > 1 else {},
            **endings.count(rows),
        }

    def tables(self, results: Json) -> list[Table]:
        def cells(name: str, own: Json) -> list[str]:
            shares = [f"{100 * share:.1f}" for share in [own["accuracy"], *own["pass_at"].values()]]
            span = Estimate(own["score"], *own["interval"]).span()
            return [name, str(own["records"]), f"{100 * own['score']:.1f}", span, *shares, *endings.cells(own)]

        heads = ["records", "score", "95% interval", "accuracy", *(f"pass@{k}" for k in results["pass_at"])]
        heads += endings.COLUMNS
        model = results["settings"].get("model", {}).get("name", "The predictions")
        notes = [f"The score is 100 times the mean reward ({self.settings['reward']}). Accuracy is in percent."]
        if self._is_seen:
            notes.append("The model was trained on this very data, so this is not a held-out score.")
        if len(results["parts"]) > 1:
            notes.append(
                "Its parts, before weighting: "
                + ", ".join(f"{k} {100 * v:.1f}" for k, v in results["parts"].items())
                + "."
            )
        if results["commonest_answer"]:
            notes.append(f"The commonest answer is right for {results['commonest_answer']:.1%} of these records.")
        if self._agent and (others := sum(not suits_agent(record) for record in self._records.values())):
            notes.append(
                f"{others} were asked without the agent, since they have no image, several images, or earlier turns."
            )
        total = cells("total", results | {"score": results["overall"]})
        first, *more = [
            Table(f"By {name}", [name, *heads], [*(cells(value, own) for value, own in groups.items()), total])
            for name, groups in (results["group_by"] or {"": {}}).items()
        ]
        return [dataclasses.replace(first, title=f"{model} on {self.title}", notes=notes), *more]

    def sections(self, rows: Sequence[Json], model: Model | None) -> list[Section]:
        figures, pixels = {}, 0
        for row in even_sample(rows, lambda row: row["group"], _PICTURED, 0):
            record = self._records[row["id"]]
            if (pixels := pixels + sum(map(math.prod, record.sizes))) <= _PICTURED_PIXELS and not row.get("error"):
                figures[row["id"]] = thumbnails(record.pictures, 320)
        cards = [
            Card(
                row["id"],
                {**self._labels[row["record_id"]], "outcome": "right" if row["accuracy_score"] >= 0.5 else "wrong"},
                {key: row.get(key) for key in ("question", "answer", "response", "error")}
                | {"score": f"{row['score']:.2f}"},
                figures.get(row["id"], ()),
            )
            for row in rows
        ]
        return [Gallery("Replies", cards, f"{len(figures)} of them are pictured, and come first.")]
