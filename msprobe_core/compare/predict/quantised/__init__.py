"""The term `quantisation` of the error model, and the faults of quantisers."""
