"""What both libraries need: module inspection, noticing changes, and the fallback to stock."""
