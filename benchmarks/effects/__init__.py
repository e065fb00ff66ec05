"""Faults inside a kernel of a pretrained model in bfloat16, each sized to double the error of the outputs."""
