"""Work out which commands a bash script would start, and with which arguments. Nothing is run."""
