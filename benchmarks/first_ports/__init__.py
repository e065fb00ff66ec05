"""First drafts of ports, each with five mistakes at once."""
