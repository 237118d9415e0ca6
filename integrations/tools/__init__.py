"""The commands that serve both libraries, and the demo model."""
