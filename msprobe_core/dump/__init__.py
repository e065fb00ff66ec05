"""The dump format: writing it, reading it, and finding dumps on disk. docs/dump-format.md specifies it."""
