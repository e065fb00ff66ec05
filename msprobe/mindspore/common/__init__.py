"""The paths of mindstudio-probe into its helpers for MindSpore."""
