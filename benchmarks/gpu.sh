#!/usr/bin/env bash
# Everything that needs a GPU. Each part runs even if one before it failed. The last two need 80 GB and the network.
cd "$(dirname "$0")/.." || exit
status=0
python -m cfgcache check || status=1
python -m pytest -m gpu || status=1  # the NCCL tests need two cards
python -m benchmarks.speed --real --rounds 3 || status=1
python -m benchmarks.generate --device cuda --dtype bfloat16 || status=1
exit $status
