"""The savings, each a step on a denoiser call's way down to the model."""
