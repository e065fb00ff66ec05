"""The paths of mindstudio-probe into its shared helpers."""
