"""Recording: what every backend shares, from the configuration to the finished record."""
