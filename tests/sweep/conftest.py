import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _cheap_collections():
    """Building models sets off full collections, each of which would walk all that the imports made."""
    gc.freeze()
    yield
    gc.unfreeze()
