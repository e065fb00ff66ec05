"""Two traces: the first step at which the runs part, and in what (long-runs.md)."""
