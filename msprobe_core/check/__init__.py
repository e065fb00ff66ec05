"""Judge single operators against a high-precision reference."""
