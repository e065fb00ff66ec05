"""The result tables: CSV, workbook, JSON and DataFrame."""
