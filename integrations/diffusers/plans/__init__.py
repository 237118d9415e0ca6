"""One plan per attention layout. A plan stands in for the stock processor during a pass."""
