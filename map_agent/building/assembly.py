"""Asks the questions of each split's scenes, and writes the released layout."""

import collections
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from map_agent.building import copies
from map_agent.building.asking import Draft, QuestionGenerator
from map_agent.building.labels import read_scenes
from map_agent.building.labels.geojson import Naming
from map_agent.building.options import deal_options
from map_agent.building.questions import MAKERS
from map_agent.building.scene import Scene
from map_agent.building.scene_labels import SceneLabels, write_labels
from map_agent.building.splits import divide, read_places
from map_agent.building.windows import windows
from map_agent.questions import tasks as task_table
from map_agent.questions.dataset import FORMAT_VERSION, MARKED, PROVENANCE, WINDOW, split_name
from oddgrid.io import files, terminal
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.paths import PathLike, local_path

MAX_SHARE = 1e-4
MAX_WINDOWS = 32


def build_benchmark(
    images: PathLike,
    labels: PathLike,
    out: PathLike,
    *,
    format: str | None = None,
    classes: PathLike | None = None,
    max_share: float = MAX_SHARE,
    per_scene: int = 4,
    splits: Mapping[str, float] | None = None,
    tasks: Sequence[str] = (),
    seed: int = 0,
    bands: Sequence[int] = (),
    description: str | None = None,
    class_field: str | None = None,
    class_name: str | None = None,
    window: int | None = None,
    max_windows: int = MAX_WINDOWS,
    places: PathLike | None = None,
) -> Json:
    """Builds a benchmark from detection labels, and returns the content of its `benchmark.json`.

    Each scene gets at most `per_scene` questions of each task. `max_share` is the largest fraction of the image that
    a target may cover.

    With `window`, images are cut into windows of that side. Each is a scene, and those of one image stay in one
    split. `max_share` is then a fraction of the window, so raise it: `map-agent build` uses 0.01. An image gives
    at most `max_windows`, so that no large one takes most of the questions.

    `places` is a table with the columns image and place. The images of a place stay in one split.
    """
    out, selected = local_path(out).resolve(), task_table.select(tasks)
    shares = {split_name(name): share for name, share in (splits or {"Test": 1}).items()}
    require(min(shares.values()) > 0, "Each split's share must be above 0.")
    require(
        0 < max_share <= 1, f"A target's largest share of the image must be above 0 and at most 1, not {max_share}."
    )
    require(window is None or 64 <= window <= 4096, f"A window's side must be from 64 to 4096 pixels, not {window}.")
    scenes = read_scenes(
        Path(images).expanduser(),
        Path(labels).expanduser(),
        format,
        Path(classes).expanduser() if classes else None,
        Naming(class_field, class_name),
    )
    families, located = _families(scenes), read_places(places, scenes) if places else {}

    def generator(scene: Scene, digest: str) -> QuestionGenerator:
        return QuestionGenerator(scene, families, max_share, [seed, int(digest[:8], 16)])

    def has_targets(scene: Scene) -> bool:
        return bool(generator(scene, "0").targets)

    with files.staged_folder(out) as partial:
        counts: dict[str, collections.Counter[str]] = {}
        unasked: list[str] = []
        with terminal.progress("building", len(scenes)) as advance:
            done = itertools.count(1)
            for split, own in divide(scenes, shares, seed, located).items():
                writer = _Writer(partial, split, seed, () if window else bands)
                for digest, scene in own:
                    if window:
                        for part in windows(scene, window, partial, bands, has_targets, max_windows, seed):
                            own_digest = files.sha256(part.image)
                            writer.add(generator(part, own_digest), own_digest, selected, per_scene, scene.image.stem)
                    else:
                        writer.add(generator(scene, digest), digest, selected, per_scene, scene.image.stem)
                    advance(next(done))
                counts[split] = writer.finish()
                unasked += [scene.image.name for _, scene in own if scene.image.stem not in writer.asked]
                require(counts[split], _nothing_to_ask(split, [scene for _, scene in own], max_share, window))
        made = {
            "format_version": FORMAT_VERSION,
            "description": description or f"{out.name}: questions built from detection labels, not UHR-Micro",
            "settings": {"max_share": max_share, "per_scene": per_scene, "seed": seed, "splits": shares}
            | ({"window": window, "max_windows": max_windows} if window else {})
            | ({"places": len(set(located.values()))} if located else {}),
            "questions": counts,
            "scenes_without_questions": unasked,
            "unsupported": {
                task: MAKERS[task][1] for task in selected if not any(own[task] for own in counts.values())
            },
        }
        files.write_json(partial / PROVENANCE, made)
    return made


def _families(scenes: Sequence[Scene]) -> dict[str, str]:
    """Each class's supercategory, or else its last word.

    A class that names a family, as "truck" does beside "cargo truck", is left out: no answer about it is clear.
    """
    annotations = (annotation for scene in scenes for annotation in scene.annotations if not annotation.doubtful)
    families = dict(
        sorted(
            {annotation.name: annotation.family or annotation.name.split()[-1] for annotation in annotations}.items()
        )
    )
    parents = {family for name, family in families.items() if family != name}
    return {name: family for name, family in families.items() if name not in parents}


def _nothing_to_ask(split: str, scenes: Sequence[Scene], max_share: float, window: int | None) -> str:
    shares = (one.box.area / window**2 if window else scene.share(one) for scene in scenes for one in scene.annotations)
    least = min(shares, default=None)
    hint = (
        "It has no labelled objects." if least is None else f"Its smallest object covers {least:.4%}; see --max_share."
    )
    return f"The {split} split supports no question about targets under {max_share:.4%} of the image. {hint}"


class _Placed(NamedTuple):
    """A draft, with where it and its image are stored."""

    task: str
    draft: Draft
    scene: Scene
    source: str
    name: str
    image: str
    image_digest: str


class _Writer:
    """Writes one split."""

    def __init__(self, root: Path, split: str, seed: int, bands: Sequence[int]) -> None:
        self._bands = bands
        self._root, self._split, self._random = root, split, np.random.default_rng(seed)
        self._rows: list[Json] = []
        self._labels: list[SceneLabels] = []  # Not of a Test split, which is never trained on.
        self._namings: list[_Placed] = []  # They get their options once all are known.
        self.asked: set[str] = set()  # The scenes that have a question.
        self._places: dict[tuple[str, int], Iterator[int]] = {}

    def _right_place(self, task: str, options: int) -> int:
        """Each comes equally often."""
        shuffles = (self._random.permutation(options).tolist() for _ in itertools.count())
        return next(self._places.setdefault((task, options), itertools.chain.from_iterable(shuffles)))

    def add(self, generator: QuestionGenerator, digest: str, tasks: Sequence[str], per_scene: int, source: str) -> None:
        """`source` names the scene, or that of which it is a window."""
        scene, drafts = generator.scene, []
        for task in tasks:
            generator.reseed(list(MAKERS).index(task))
            drafts += [(task, draft) for draft in itertools.islice(_distinct(MAKERS[task][0](generator)), per_scene)]
        (self._root / "Datasource").mkdir(exist_ok=True)
        # With the digest, since images in different folders can have one name.
        stem, suffix = f"Datasource/{scene.image.stem}_{digest[:6]}", copies.drawn_suffix(scene)
        plain, marked = stem + (suffix if scene.is_turned else scene.image.suffix.lower()), f"{stem}_marked{suffix}"
        digests = {}
        if is_taught := self._split != "Test":
            self._labels.append(SceneLabels.of(scene, plain, generator.families, is_drawn=scene.image.stem != source))
        if is_taught or any(not draft.marked for _, draft in drafts):
            copies.write_plain(scene, self._root / plain)
            digests[plain] = files.sha256(self._root / plain) if scene.is_turned else digest
        if any(draft.marked for _, draft in drafts):
            copies.write_marked(scene, generator.marks, self._root / marked, self._bands)
            digests[marked] = files.sha256(self._root / marked)
        for number, (task, draft) in enumerate(drafts):
            name, image = f"{self._split}/{task}/{Path(stem).name}_{number:03}.json", marked if draft.marked else plain
            placed = _Placed(task, draft, scene, source, name, image, digests[image])
            if draft.is_naming:
                self._namings.append(placed)
            else:
                self._write(placed)

    def _write(self, placed: _Placed) -> None:
        question = self._question(placed.task, placed.draft, placed.scene, placed.source)
        files.write_json(self._root / placed.name, question)
        self.asked.add(placed.source)
        self._rows.append(
            {
                "split_position": len(self._rows),
                "qa_relpath": placed.name,
                "task_key": placed.task,
                "image_relpath": placed.image,
                "image_width_px": placed.scene.size[0],
                "image_height_px": placed.scene.size[1],
                "qa_sha256": files.sha256(self._root / placed.name),
                "image_sha256": placed.image_digest,
                "question_sha256": hashlib.sha256(question["Question"].encode()).hexdigest(),
            }
        )

    def _question(self, task: str, draft: Draft, scene: Scene, source: str) -> Json:
        text, answer = draft.text, draft.answer
        if draft.wrong:
            options = [draft.wrong[index] for index in self._random.permutation(len(draft.wrong))]
            options.insert(place := self._right_place(task, len(options) + 1), answer)
            lines = [f"{letter}. {option}" for letter, option in zip("ABCD", options, strict=False)]
            text, answer = "\n".join([text, *lines, "Answer with the letter of one option."]), "ABCD"[place]
        names = {annotation.name for annotation in draft.targets}
        return {
            "Question": text,
            "Answer": answer,
            "Scene": source,
            "Class": names.pop() if len(names) == 1 else "several",
            MARKED: draft.marked,
            **({WINDOW: scene.image.stem} if scene.image.stem != source else {}),
            "TargetShare": max(map(scene.share, draft.targets)),
            "Targets": json.dumps([[round(edge, 2) for edge in annotation.box] for annotation in draft.targets]),
        }

    def finish(self) -> collections.Counter[str]:
        for task in dict.fromkeys(placed.task for placed in self._namings):
            own = [placed for placed in self._namings if placed.task == task]
            for index, draft in deal_options([placed.draft for placed in own]).items():
                self._write(own[index]._replace(draft=draft))
        files.write_atomically(self._root / f"{self._split}.jsonl", files.json_lines(self._rows))
        pairs = [{"image": row["image_relpath"], "qa": row["qa_relpath"]} for row in self._rows]
        files.write_json(self._root / self._split / "index.json", {"pairs": pairs})
        if self._labels:
            write_labels(self._root, self._split, self._labels)
        return collections.Counter(row["task_key"] for row in self._rows)


def _distinct(drafts: Iterator[Draft]) -> Iterator[Draft]:
    """Leaves out a question about the very objects of an earlier one."""
    seen = set()
    for draft in drafts:
        key = frozenset(draft.targets), draft.text if draft.marked else ""
        if key not in seen:
            seen.add(key)
            yield draft
