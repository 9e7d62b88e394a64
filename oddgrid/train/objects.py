"""Puts objects from a notebook into a config, under names that last as long as the process."""

from collections.abc import Mapping, Sequence
from typing import Any

from oddgrid.io import registry
from oddgrid.io.errors import require
from oddgrid.io.files import Json
from oddgrid.train.settings import as_dict


def with_objects(config: Any, *, data: Any, validation: Any, reward: Any, env: Any, algorithm: Any) -> Json:
    """Those that are None are left as the config has them."""
    config = as_dict(config)
    if env is not None:
        require(data is validation is reward is None, "An env has its own data and rewards, so it goes alone.")
        config["task"] = {"name": registry.hold(_label(env), env)}
    if algorithm is not None:
        config["objective"] = config.get("objective", {}) | {"name": registry.hold("algorithm", algorithm)}
    keys = {key: _data_name(key, own) for key, own in (("train", data), ("validation", validation)) if own is not None}
    if reward is not None:
        keys["reward"] = _reward_name(reward if isinstance(reward, list | tuple) else [reward])
    if keys:
        config["task"] = config.get("task", {"name": "vqa" if "train" in keys else "oddgrid"}) | keys
    return config


def _data_name(key: str, data: Any) -> str:
    require(not isinstance(data, Mapping), f"Give one split as the {key} data, such as dataset[{key!r}].")
    return str(data) if isinstance(data, str) or hasattr(data, "__fspath__") else registry.hold(key, data)


def _reward_name(terms: Sequence[Any]) -> str:
    """Each term is a function, a name such as "0.1*format", or a pair of a weight and either."""
    names: list[str] = []
    for number, term in enumerate(terms, 1):
        weight, one = term if isinstance(term, tuple) else (1, term)
        label = (
            _label(one) if sum(_label(own) == _label(one) for own in map(_function, terms)) == 1 else f"reward{number}"
        )
        name = one if isinstance(one, str) else registry.hold(label, one)
        names.append(name if weight == 1 else f"{weight}*{name}")
    return ",".join(names)


def _function(term: Any) -> Any:
    return term[-1] if isinstance(term, tuple) else term


def _label(value: Any) -> str:
    return getattr(value, "__name__", type(value).__name__).strip("<>")
