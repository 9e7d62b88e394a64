"""Questions in UHR-Micro's form: their tasks, their layout on disk, and the official parser and metrics."""
