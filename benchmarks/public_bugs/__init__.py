"""Silent numerical bugs from public reports, rebuilt in miniature.

Each case has a golden run, a run with the bug, and a healthy twin that differs from the golden run in spelling, kernel
or precision. The expected answers in `cases` are model-labelled, and were fixed before any of the runs was compared.
Recording needs torch, mindspore, transformers and peft.
"""
