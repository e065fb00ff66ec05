"""The constants of the bound and of the search, with their reasons. Those for updates are in `update_constants.py`.

`python -m benchmarks.headroom` measures how much of each bound the healthy pairs of the benchmarks use.
"""

FLOAT32 = 2.0**-24
TF32 = 2.0**-11
"""Unit roundoffs. An NPU's HF32 is at least as fine as TF32."""
FLOAT16_STEP = 2.0**-24
"""The spacing of float16's subnormal numbers."""

# What a call adds by itself
OP_ROUNDINGS = 2.0
"""One op rounds once in each run."""
REGION_ROUNDINGS = 4.0
"""Several ops in a row, whose errors add like a random walk: sixteen of them. Longer chains round with a bias, and
add one rounding for each four steps."""
SUMMATION = 170.0
"""Roundings of a float32 sum of some 30,000 terms in another order: the root of their number."""
LIBRARY = 1e-4
"""Libraries approximate tanh, exp and erf each in its own way, and differ by up to 5e-5."""
RESOLUTION = 1e-6
"""Fingerprints and sketches are stored in float32."""

# How far a healthy error may exceed its family's prediction
MARGIN = 2.2
"""Measured: the largest ratio on pretrained models is about 1.7."""
FINGERPRINT_MARGIN = 3.0
"""In its place, where one of the two errors is known from sixteen projections only."""
LEAST_GAIN = 0.8
"""On a relative error that passes a weight. Trained weights magnify a few features, errors included."""
USUAL_CREST = 4.0
"""The largest magnitude among a few thousand normal numbers, over their root mean square."""
ATTENTION_ROW_GAIN = 1.5
"""Measured: a query whose scores are large has more error than the others."""

# Directions
FACTOR_SHARE = 0.55
OFFSET_SHARE = 0.3
"""Measured: the most of its error that shows in a healthy value's norm, and in its mean."""
CHANCE_GAIN = 2.0
"""Further, on the share that the mean of n independent errors has: one over the root of n."""
ROUNDED_MEAN = 0.1
"""Of an op's rounding, the most that shows in the mean of values that are centred on zero."""
BIAS_GAIN = 2.0
"""On the common factor or offset that a value inherits. Those of two operands add, and a square doubles it."""
GROSS_ERROR = 0.6
"""Of one row of a gradient, or of a tensor's largest element: no smooth function of small errors gives this."""
CHANNEL_GAIN = 2.3
"""Measured: a norm over channels magnifies the errors in those that vary little."""
WORST_ROW_GAIN = 3.5
"""Measured: the worst row over the worst that it is computed from."""

# What a call makes of the error that it is given, where no family predicts that
GAIN = 5.0
"""Measured: well-conditioned calls use about half of it."""
SIMPLE_GAIN = 3.0
"""In its place, for ops that move, add or scale elements, and for a difference that has a direction. Also measured."""
REGION_GAIN = 1.5
"""Further, for several ops in a row."""
SCATTER_GAIN = 2.0
"""Further, for a weight's gradient or a tensor of few elements: its error is a short sum of terms with both signs."""
STATISTICS_GAIN = 4.0
"""Further, where errors are only estimated from four statistics."""
FEW_ELEMENTS = 64
"""Fewer than this scatter."""
DRIFT_SHARE = 0.5
"""The share of the largest rounding error so far that every later value may inherit. A huge element hides the errors of
the others in a relative error, and they show again when a norm or a slice removes that element."""
DRIFT_CEILING = 12.0
"""Roundings; three regions' worth. A larger error is no measure of a run's general noise."""
ROW_GAIN = 6.0
"""Measured: the worst row over the typical one, or over the worst that it is computed from."""
LARGEST_STRETCH = 0.3
"""Noise turns a long vector and keeps its length: it changes the norm by less than this, however large it is."""
SIZES_PREDICT = 3.0
"""Sizes predict a result's norm to within this factor, which `GAIN` covers. Beyond it, terms have cancelled."""

# Jumps: ReLU's gradient, rounding to integers, thresholds and choices
JUMP_GAIN = 2.0
"""A share e of the values lies within e of a jump, and each of those then differs wholly: an error of √e."""
UNLIKELY = 1e-4
"""Fewer elements than this are expected at a jump: none is allowed to have crossed it."""
UNSEEN_JUMPS = 0.45
"""The most that jumps in unrecorded code explain, so that a factor of two, an error of 0.5, still counts."""

# Weights
STORAGE_ROUNDINGS = 1.5
"""A loaded weight was rounded once, to its dtype; its estimate scatters."""

# Results
RESULT_GAIN = 2.0
"""A result keeps half of its digits: its error stays under this times the root of the unit roundoff."""
GRADIENT_GAIN = 3.0
"""Further, for gradients: they pass through every layer again, and take up the error of its values."""
MAGNIFIED_GAIN = 4.0
"""A cancellation or a jump on the way magnifies errors. Results may be off by this times the largest such error, which
allows for sixteen of them that add in squares."""
LARGEST_OUTPUT_ERROR = 0.15
"""Outputs that are farther apart are not called close, whatever explains it."""

# Measured floors
NOISE_GAIN = 4.0
"""A second golden run is one sample of the noise."""
REFERENCE_GAIN = 3.0
"""The target may be this much farther from the reference than the golden run is."""
