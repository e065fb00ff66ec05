"""How one run is divided: its ranks, batches, pipeline stages and tokens."""
