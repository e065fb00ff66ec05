"""The constants by which updates are judged, and each step against the steps before it."""

LARGEST_ERROR = 2.0
"""That of two opposite vectors."""

# One weight's movement
SAME_GRADIENTS = 1e-4
"""Of an update made from equal gradients: room for another implementation of one optimizer."""
LEAST_BOUND = 0.01
"""Of any other update."""
SIGN_GAIN = 5.0
"""Adam steps by a gradient's sign, of which an error e flips a share e: an error of 2√e, with scatter."""
NOISY_ROWS = 0.6
"""Adam steps at random where a gradient is only noise. This is the error of a sixth of the rows."""
TELLING = 0.15
"""A gradient with less error than this fixes the length of its update."""
LARGEST_STRETCH = 0.4
"""Noise changes the length of one matrix's update by less than this. A factor of two is an error of 0.5."""
STRETCH_GAIN = 2.0
"""A sum of gradients, such as a moment, changes its length by less than this times their error."""
COMMON_STRETCH = 0.25
"""Noise changes the length of the median matrix's update by less than this."""
STRETCH_SHARE = 0.8
"""Two vectors differ mostly in length if that is this share of their error."""
LARGEST_BLUR = 1 / 3
"""A movement tells nothing if the rounding of the stored weight is a larger share of it."""
SUMMARY_BLUR = 2.0**-22
"""Of a weight's norm, what its fingerprint leaves open: four roundings of float32."""
STANDSTILL = 0.1
"""A weight that moves by under this share of its partner's movement has not been updated."""
SEVERAL = 3
"""So many wrong weights can have a common cause."""
OTHER_LAYOUT = 0.45
"""Two weights that are farther apart are taken to hold their elements in different orders."""
DECAY_SHARE = 0.5
"""Noise changes a weight's norm by less than this share of its update's error. Weight decay does by all of it."""
COMPENSATION = 0.5
"""Code beside the optimizer does part of the other optimizer's work if it leaves under this share of their error."""

# Weights that have drifted apart
ALIGNED_GAIN = 2.5
"""Measured. Updates lie along a layer's inputs, so their error passes the layer at more than its mean gain."""
DRIFT_GAIN = 20.0
"""Measured: the error of a model's outputs over the largest drift of a matrix."""
LARGEST_DRIFT_NOISE = 0.1
"""The most that drift adds to the bound of a result, unless earlier steps show that it has grown smoothly."""
PEER_GAIN = 10.0
"""Measured: the drift of one weight over that of the median matrix."""
LARGEST_DRIFT = 0.3
"""Weights that are farther apart have not just drifted, unless the compared steps show how."""
NOISE_ERROR = 0.3
"""A gradient that is as small as rounding, and has this much error, is mere noise."""

# A step against the steps before it
RECENT_STEPS = 8
"""So many earlier steps show the usual errors."""
ENOUGH_STEPS = 3
"""With fewer, the usual errors can widen a bound but not narrow it."""
UPDATE_GROWTH = 3.0
"""Measured: an update's error over the largest in the recent steps, beside what its gradient's error adds."""
JUMP = 6.0
"""Measured: an error that is this many times the largest in the recent steps has not grown smoothly."""
LEAST_FACTOR = 0.02
"""A smaller factor on a value may be what one update makes of a ReLU that fell the other way."""
MARGINAL = 3.0
"""Measured: over hundreds of steps, drift takes a few values this far beyond their bound, in their size or in a row."""
MARGINAL_JUMP = 2.0
"""Such a value counts if its error is this many times the largest at its module in the recent steps."""
PARTED = 0.5
"""Where outputs are this far apart, a fault that doubles a value would not show."""
