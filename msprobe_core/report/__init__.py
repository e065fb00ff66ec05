"""Results for people: the terminal, tables and pages."""

PAGE = "report.html"
"""The page of a comparison or of one dump, in the output folder."""
