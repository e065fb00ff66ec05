"""mindstudio-probe's paths into the training monitor."""
