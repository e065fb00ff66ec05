"""Check the calls of a running job: the sender, the two transports and the checker."""
