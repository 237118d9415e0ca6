"""A disk that fills up."""

from contextlib import contextmanager

import pytest


@contextmanager
def full_disk(room=200):
    """The system cuts off any file at so many bytes, whichever library writes it."""
    resource = pytest.importorskip("resource")
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
