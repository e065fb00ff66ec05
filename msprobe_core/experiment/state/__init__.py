"""What a pass may change in a model and its inputs, and how that is put back."""
