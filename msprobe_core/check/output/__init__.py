"""The files and the summary that a check leaves."""
