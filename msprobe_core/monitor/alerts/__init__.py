"""Find anomalies in what was sampled."""
