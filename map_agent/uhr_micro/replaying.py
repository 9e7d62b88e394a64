"""Runs a folder's stored traces through the agent again."""

from pathlib import Path

from map_agent.uhr_micro import single
from map_agent.uhr_micro.agents import Agent
from map_agent.uhr_micro.prompt import direct_frame
from map_agent.uhr_micro.tasks import TASKS
from oddgrid.evaluation import runner
from oddgrid.io import files
from oddgrid.io.errors import require
from oddgrid.io.journal import read_journal
from oddgrid.io.paths import PathLike
from oddgrid.rollout import replay


def replay_folder(folder: PathLike) -> int:
    """Needs neither the model nor the images. Returns the count of traces, and refuses one that diverges."""
    asked, evaluated = Path(folder, "trace.json"), Path(folder, "settings.json")
    require(asked.exists() or evaluated.exists(), f"{folder} holds neither trace.json nor an evaluation.")
    if asked.exists():
        settings = files.read_object(asked)
        files.check_version(settings, single.FORMAT_VERSION, asked)
        rows = [settings]
    else:
        stored = files.read_object(evaluated)
        files.check_version(stored, runner.FORMAT_VERSION, evaluated)
        settings, rows = stored["settings"]["benchmark"], read_journal(Path(folder, "samples.jsonl"))
        require(settings.get("name") == "uhr_micro", f"{folder} is not an evaluation on UHR-Micro.")
    complete = [row for row in rows if row.get("trace") and not row.get("error")]
    for row in complete:
        kind = TASKS[row["task"]] if "task" in row else single.kind_of(row["question"])
        frame = direct_frame(tuple(row["size"]), settings.get("protocol", "base1000"))
        response = replay(*Agent.from_settings(settings).start(row["question"], kind, frame), row["trace"])
        require(response == row["response"], f"{row['id']}: the agent no longer makes these calls, or this answer.")
    return len(complete)
