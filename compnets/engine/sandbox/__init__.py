"""Running a model at chosen weights, mode and precision, and leaving it as it was."""
