"""One plan per attention layout. A plan patches the stock processor during a pass."""
