"""Which tokens, modules and shards of one run are which of the other."""
