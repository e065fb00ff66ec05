"""Take statistics of activations, weights, gradients and communication."""
