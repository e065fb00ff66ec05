"""Which rows, shards, ranks and steps of one run are which of the other."""
