"""The exact cache in diffusers pipelines. docs/design.md follows one call through these files."""
