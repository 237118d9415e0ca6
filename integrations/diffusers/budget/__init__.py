"""Runs a share of a loop's denoiser passes, and predicts the rest at the denoiser's boundary."""
