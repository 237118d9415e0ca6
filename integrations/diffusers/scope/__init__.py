"""Scopes one call of a pipeline: its run, what the run patches, and what the call takes and returns."""
