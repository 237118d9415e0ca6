"""Adapters for other libraries. They depend on the engine, never the reverse."""
