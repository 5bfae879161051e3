"""The model: what a checkpoint describes, how its weights are read, and the one decoder."""
