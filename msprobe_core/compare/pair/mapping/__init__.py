"""Mapping files, with which users overrule the pairing."""
