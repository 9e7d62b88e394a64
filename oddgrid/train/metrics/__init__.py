"""What a run shows of itself: metric rows, sampled groups, trackers and the report."""
