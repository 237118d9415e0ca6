"""ERNIE-Image. Its pipeline batches the branches, and its blocks share one modulation, so nothing is saved."""

from ..model.family import Family

FAMILY = Family(name="ERNIE-Image", model="ErnieImageTransformer2DModel")
