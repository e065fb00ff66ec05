"""Which call and which source line a finding is laid to."""
