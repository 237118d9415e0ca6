"""A budget below 1: only that share of the denoiser passes runs, and the others are predicted."""
