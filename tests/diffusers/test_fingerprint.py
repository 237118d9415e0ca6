from unittest import mock

import pytest
import torch

from cfgcache.integrations.common import fingerprint


@pytest.mark.parametrize("shape", [(1, 1024, 256), (1024, 256), (2**18,), (2**16, 3)])
def test_little_of_a_large_weight_is_hashed_and_any_edit_shows(shape):
    """Position embeddings are one huge row."""
    model = torch.nn.Identity()
    model.weight = torch.nn.Parameter(torch.randn(shape))
    with mock.patch.object(fingerprint, "digest", wraps=fingerprint.digest) as digest:
        before = fingerprint.model_digest([model], model, ())
    assert sum(part.nbytes for part in digest.call_args.args[1]) < model.weight.nbytes / 50
    model.weight.data.view(-1)[-1] += 1
    assert fingerprint.model_digest([model], model, ()) != before
