"""A recorded call in a form that can be made again."""
