"""Answers a pipeline's encoders from the prompt cache, which outlives a call."""
