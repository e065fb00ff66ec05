"""The task `trace`: a few numbers for each weight, in every step of a long run."""
