"""Run the stages for one step of one rank, and join steps and ranks into one verdict."""
