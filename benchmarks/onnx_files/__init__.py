"""Exported and hub files against PyTorch: healthy in each form that people have, and with faults planted in them."""
