"""`calibrate`: fits a profile to a pipeline, and measures it."""
