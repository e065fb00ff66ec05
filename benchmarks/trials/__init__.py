"""What the benchmarks of verdicts share: planted faults, true errors, and the score."""
