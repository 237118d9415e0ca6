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


CROSS = _saves("prompt prepared for attention once")
IMAGE_KEYS = _saves("input image prepared for attention once")
PREFIX = _saves("prompt and input images read once")
MASKED = _saves("the prompt's padding skipped")
FOLDED_KEYS = _saves("repeated prompt tokens read once")
CONSTANT = _saves("an empty prompt needed no attention")
PADDING = _saves("padding dropped")
FOLDED_TOKENS = _saves("repeated prompt tokens computed once")
TEXT_STAGES = _saves("prompt-only layers run once")
IMAGE_STAGES = _saves("image-only layers shared")
PACKED = _saves("guidance run in one pass")
OTHER_FAMILY = left("is not of a supported family")
NO_DENOISER = left("has no unet or transformer")
# Its family saves only across branches, which it lacks, or only under offload. The report points to `budget`.
NOTHING = Outcome()
