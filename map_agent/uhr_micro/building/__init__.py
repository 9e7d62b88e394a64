"""Makes a benchmark in UHR-Micro's layout from detection labels."""
