"""The reasons that a cause can have. A rule is a pure function in a file of its name, and claims only what it checked.

`setup` holds what differs before anything is computed, `values` what the two tensors show, `code` where in the code the
difference arises, and `update` what goes wrong in the optimizer's step. Each package lists its rules in their order.
"""
