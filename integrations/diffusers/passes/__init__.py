"""Recognises each pass of a denoiser, and handles its arguments."""
