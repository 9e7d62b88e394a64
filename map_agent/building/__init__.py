"""Makes a benchmark in UHR-Micro's layout from detection labels."""

from map_agent.building.assembly import build_benchmark

__all__ = ["build_benchmark"]
