"""The statistics of dumps and monitors in SQLite, in the tables that mindstudio-probe's TensorBoard plugin reads."""
