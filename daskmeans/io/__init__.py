"""Sources, array output and the model file."""
