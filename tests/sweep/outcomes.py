"""What a report can say. Join these with `|`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    applied: frozenset[str] = frozenset()
    reason: str = ""  # a part of every fallback

    def __or__(self, other):
        return Outcome(self.applied | other.applied, self.reason or other.reason)


def _saves(saving):
    return Outcome(frozenset([saving]))


def left(reason):
    return Outcome(reason=reason)


CROSS = _saves("text K/V computed once")
IMAGE_KEYS = _saves("image K/V computed once")
PREFIX = _saves("prefix K/V computed once")
MASKED = _saves("masked keys dropped")
FOLDED_KEYS = _saves("identical keys folded")
CONSTANT = _saves("one-key branch answered by a constant")
PADDING = _saves("padding dropped")
FOLDED_TOKENS = _saves("identical tokens folded")
TEXT_STAGES = _saves("text stages computed once")
IMAGE_STAGES = _saves("image stages shared")
PACKED = _saves("branches packed")
OTHER_FAMILY = left("is not of a supported family")
NO_DENOISER = left("has no unet or transformer")
# Its family saves only across branches, which it lacks, or only under offload. The report points to `budget`.
NOTHING = Outcome()
