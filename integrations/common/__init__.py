"""What both libraries need: module inspection, hook watching and the fallback to stock."""
