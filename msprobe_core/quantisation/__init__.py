"""What is known of quantisation, on plain arrays: finding a grid, the noise that it makes, and a quantiser's faults."""
