"""Compare what two runs were given, before any dump: environment, packages, settings, weights, data and seeds."""
