"""`msprobe run`: record a program that never calls the debugger."""
