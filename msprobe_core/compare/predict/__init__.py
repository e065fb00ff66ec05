"""The error model: how far rounding alone takes each value from its partner (docs/bound.md)."""
