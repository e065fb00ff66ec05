"""What an op's plain arguments do to its result, by their canonical names."""

DEFINING = frozenset(
    "eps approximate negative_slope label_smoothing scale is_causal other alpha exponent largest descending"
    " lr betas weight_decay nesterov dampening amsgrad maximize bias_correction".split()
)
"""They change the function that is computed, however little that shows on one batch in low precision."""

DEFINING_IN_TRAINING = frozenset(("momentum", "p", "dropout_p"))

WITHOUT_EFFECT = frozenset(
    "inplace dtype device layout memory_format non_blocking copy foreach fused capturable async_op requires_grad"
    " pin_memory _stacklevel initial_lr has_bias differentiable grad_scale".split()
)
"""They choose an implementation or a storage."""
