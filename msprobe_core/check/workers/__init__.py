"""The processes in which calls are checked."""
