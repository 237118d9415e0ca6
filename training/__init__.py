"""How the demo model and the test UNets were trained. None of this is installed."""
