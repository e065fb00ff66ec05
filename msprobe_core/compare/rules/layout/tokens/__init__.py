"""What goes wrong in padding, packing and decoding. The first rule that applies gives the reason."""

from msprobe_core.compare.rules.layout.tokens.cache import cache
from msprobe_core.compare.rules.layout.tokens.packing import packing
from msprobe_core.compare.rules.layout.tokens.padding_attended import padding_attended
from msprobe_core.compare.rules.layout.tokens.position_offset import position_offset

RULES = (position_offset, padding_attended, packing, cache)
