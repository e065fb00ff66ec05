"""The results of a plain pass of each model: finding them, pairing them and holding them to their bounds."""
