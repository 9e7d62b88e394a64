"""OddGrid-GRPO without the curriculum. It has the presets of grpo_curriculum.py."""

import functools

from oddgrid.configs import grpo_curriculum

ACCELERATOR_PRESET = grpo_curriculum.ACCELERATOR_PRESET

get_config = functools.partial(grpo_curriculum.get_config, curriculum=False, objective="grpo")
