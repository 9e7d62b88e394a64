"""Runs a folder's stored traces through the agent again."""

from pathlib import Path
from typing import NamedTuple

from map_agent.agent import VERSION, Contract
from map_agent.agent.first_wording import read_first_contract
from map_agent.agent.search.query import SearchQuery
from map_agent.agent.search.terrain import Terrain
from map_agent.asking import folder as ask_folder
from map_agent.questions.tasks import TASKS, kind_of
from map_agent.uhr_micro.agents import Agent
from map_agent.uhr_micro.prompt import direct_frame
from oddgrid.evaluation import folder as evaluation_folder
from oddgrid.io import files
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.io.journal import read_journal
from oddgrid.io.paths import PathLike
from oddgrid.rollout import replay


class Replayed(NamedTuple):
    repeated: int
    outdated: dict[str, int]  # By id, the agent version of each older trace that no longer replays.


def replay_folder(folder: PathLike) -> Replayed:
    """Replays every trace, without the model or the images.

    Raises `UserError` if a trace from the current version of the agent gives other calls or another answer.
    """
    count, outdated = 0, {}
    for settings, row in _traces(Path(folder).expanduser()):
        if not row.get("trace") or row.get("error"):
            continue
        size, version = (row["size"][0], row["size"][1]), row.get("agent_version", 1)
        stored = row.get("contract")
        contract = Contract.from_stored(stored) if stored else None
        question = contract.question if contract else row["question"]
        contract = read_first_contract(question, size) if version == 1 else contract
        kind = TASKS[row["task"]] if "task" in row else kind_of(contract.answer) if contract else None
        agent, frame = Agent.from_settings(settings), direct_frame(size, settings.get("protocol", "base1000"))
        start = agent.start(question, kind, frame, contract, [(x, y) for x, y in row.get("oracle", ())])
        if contract and "search" in row:
            swept = SearchQuery.read(row["search"]), Terrain.from_stored(row["terrain"])
            start = agent.search_state(contract, *swept), start[1]
        if replay(*start, row["trace"]) == row["response"]:
            count += 1
        else:
            require(version != VERSION, f"{row['id']}: the agent no longer makes these calls, or this answer.")
            outdated[row["id"]] = version
    return Replayed(count, outdated)


def _traces(folder: Path) -> list[tuple[Json, Json]]:
    """Each row, with the settings of its agent."""
    if (evaluated := folder / "settings.json").exists():
        stored = files.read_object(evaluated)
        files.check_version(stored, evaluation_folder.FORMAT_VERSION, evaluated)
        settings = stored["settings"]["benchmark"]
        require(settings.get("name") == "uhr_micro", f"{folder} is not an evaluation on UHR-Micro.")
        return [(settings, row) for row in read_journal(folder / "samples.jsonl")]
    asked = {
        path: files.read_object(path) for pattern in ("trace.json", "*/trace.json") for path in folder.glob(pattern)
    }
    require(asked, f"{folder} holds neither trace.json nor an evaluation.")
    for path, row in asked.items():
        files.check_version(row, ask_folder.FORMAT_VERSION, path)
    return [(row, row) for row in asked.values()]
