"""A benchmark and an agent of your own. Copy this file anywhere, and change them.

python eval.py --bench=examples/own_benchmark.py:Colours
python eval.py --bench=uhr_micro --agent=examples/own_benchmark.py:look_at_the_centre
"""

from typing import Any

from PIL import Image

from map_agent.agent import Contract
from map_agent.imagery import Rect, views
from oddgrid.evaluation import Call, Episode, one_question, single_call


class Colours:
    ids = ("red", "green", "blue", "yellow")

    def episode(self, id: str) -> Episode:
        return one_question(id, "What colour is this?", [Image.new("RGB", (64, 64), id)], max_tokens=16)

    def score(self, id: str, response: str) -> float:
        return id in response.lower()


def look_at_the_centre(contract: Contract) -> tuple[Any, Any]:
    """An agent is a first state and a step function. `single_call` makes the one call that is its state."""
    place = contract.given[0] if contract.given else Rect.of(contract.size)
    return Call("answer", contract.question, (views.window(place.centre, contract.size),), 64), single_call
