"""Recording quantised layers: which modules they are, and the linear map that each stands for."""
