"""Surveys a model: its family, its arguments, its present state, and which savings that state rules out."""
