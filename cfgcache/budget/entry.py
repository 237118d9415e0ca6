"""One entry of a profile: the loop that it was fitted for, what to do in it, and how well that did."""

import math
import re
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from ..report import by_output
from .constants import Prior
from .psnr import MAX_PSNR, mean_psnr
from .schedule import CONDITIONAL, FULL, SKIPPED
from .solver import MAX_WEIGHT, term_counts

MAX_STEPS = 200  # placing the computed steps takes cubic time
# On the demo, noise levels this far from the fitted ones add an error near that of this PSNR, in proportion.
LEVEL_TOLERANCE, AT_PSNR = 0.004, 58
MAX_TOLERANCE = 0.01  # the farthest that was measured
# Of a call's guidance scale over the fitted one. `python -m benchmarks.calibration guidance` shows a fit's lead there.
GUIDANCE_RATIOS = 0.5, 1.25
GUIDANCE = re.compile(r"(\w*guider\w*\.)?(guidance|true_cfg)_scale(_2)?")
RULE = "the default rule"  # among an entry's baselines
USUAL_SPREAD = 5  # dB: the standard deviation among the images of the small trained models


@dataclass(frozen=True)
class Setting:
    """What a denoising loop must share with the calibrated ones."""

    denoisers: tuple[str, ...]  # classes
    call: dict[str, Any]  # the pipeline's and the scheduler's class, the dtype, the guidance scales
    configs: dict[str, dict[str, Any]]  # by component
    noisy: bool
    levels: tuple[float, ...]
    latents: tuple[int, ...]  # the shape of one sample's, which may differ
    adapters: int  # LoRAs that are loaded, and so may this

    @property
    def scales(self) -> dict[str, Any]:
        """Returns the call's and its guiders' scales, by name. Each is a number or a list of numbers."""
        found = {name: value for name, value in self.call.items() if not name.startswith("the ")}
        for part, config in self.configs.items():
            found |= {f"{part}.{key}": x for key, x in config.items() if GUIDANCE.fullmatch(f"{part}.{key}")}
        return found

    def without_scales(self, names: Collection[str] | None = None) -> "Setting":
        """Returns the setting less these of its `scales`, or less all of them."""
        names = self.scales if names is None else names
        call = {name: value for name, value in self.call.items() if name not in names}
        configs = {
            part: {key: value for key, value in config.items() if f"{part}.{key}" not in names}
            for part, config in self.configs.items()
        }
        return replace(self, call=call, configs=configs)

    def guidance_ratio(self, other: "Setting") -> float:
        """Returns by what factor the two settings' guidance scales differ at most."""
        return max((max(ratio, 1 / ratio) for ratio in self._guidance_ratios(other).values()), default=1.0)

    def _guidance_ratios(self, other: "Setting") -> dict[str, float]:
        ratios = {}
        for name, own in self.scales.items():
            pair: Any = own, other.scales.get(name)
            if GUIDANCE.fullmatch(name) and all(isinstance(scale, (int, float)) and scale > 0 for scale in pair):
                ratios[name] = pair[1] / pair[0]
        return ratios

    def difference(
        self, other: "Setting", tolerance: float = LEVEL_TOLERANCE, guidance_ratios: tuple[float, float] = (1, 1)
    ) -> str | None:
        """Returns what keeps a fit for this setting from serving the other."""
        least, most = guidance_ratios
        near = [name for name, ratio in self._guidance_ratios(other).items() if least <= round(ratio, 9) <= most]
        return self.without_scales(near)._difference(other.without_scales(near), tolerance)

    def _difference(self, other: "Setting", tolerance: float) -> str | None:
        pairs = {name: (self.call.get(name), other.call.get(name)) for name in self.call | other.call}
        pairs |= {"the denoiser": (self.denoisers, other.denoisers), "added noise": (self.noisy, other.noisy)}
        for part in self.configs.keys() & other.configs.keys():
            own, given = self.configs[part], other.configs[part]  # a new release of diffusers may add keys
            pairs |= {f"{part}.config.{key}": (own[key], given[key]) for key in own if key in given}
        pairs["the number of steps"] = len(self.levels), len(other.levels)
        for name, (fitted, found) in pairs.items():
            if fitted != found:
                return f"{name} is {_brief(found)}, not {_brief(fitted)}"
        if (distance := self.distance(other)) > tolerance:
            cause = f" (latents of {other.size}, not {self.size})" if self.latents != other.latents else ""
            return f"the noise levels differ by up to {distance:.2g}, where {tolerance:.2g} is allowed{cause}"
        return None

    def distance(self, other: "Setting") -> float:
        return max(abs(own - given) for own, given in zip(self.levels, other.levels, strict=True))

    @property
    def size(self) -> str:
        return "x".join(map(str, self.latents))


@dataclass(frozen=True)
class Score:
    """One method on the held-out samples. PSNR is in dB against stock."""

    method: str
    budget: float
    psnr: float
    worst: float
    each: tuple[float, ...]  # sample's PSNR, of its worst output
    outputs: tuple[tuple[str, float], ...] = ()  # each one's name and mean; sound has its SNR

    @classmethod
    def of(cls, method: str, budget: float, samples: Sequence[Mapping[str, float]]) -> "Score":
        each = tuple(round(min(sample.values()), 2) for sample in samples)
        outputs = tuple((name, round(mean_psnr(sample[name] for sample in samples), 2)) for name in samples[0])
        return cls(method, budget, round(mean_psnr(each), 2), min(each), each, outputs)

    @property
    def uncertainty(self) -> float:
        return _standard_error(self.each) if self.worst < MAX_PSNR else 0.0

    def is_clearly_above(self, other: "Score", standard_errors: float = 2) -> bool:
        """Returns whether it is better by so many standard errors of the samples' differences."""
        differences = [own - others for own, others in zip(self.each, other.each, strict=True)]
        return self.psnr - other.psnr > standard_errors * _standard_error(differences)

    @property
    def reached(self) -> float:
        """Returns the highest target that nine images in ten will reach, by these samples."""
        from ..audits.forecast import reached_by  # `import cfgcache` needs no numpy

        predicted = [psnr for psnr in self.each if psnr < MAX_PSNR]
        return reached_by(predicted) if predicted else MAX_PSNR

    def __str__(self) -> str:
        mean = f"{self.psnr:5.1f} dB +/- {self.uncertainty:.1f}"
        return f"{mean}, worst {self.worst:5.1f}, at a cost of {self.budget:.3g}{by_output(dict(self.outputs))}"


@dataclass(frozen=True)
class Misses:
    """What the calibrated calls' own misses showed of one stream."""

    roughness: tuple[float, ...]  # in dB, by gap


@dataclass(frozen=True)
class Entry:
    fitted_for: Setting
    passes: str  # FULL, CONDITIONAL or SKIPPED, for each step
    restarts: tuple[int, ...] = ()  # the steps at which the model or the branches change
    weights: tuple[tuple[tuple[float, ...], ...], ...] = ()  # by scheduler, segment and term; none for the default rule
    scores: tuple[Score, ...] = ()  # its own and then its baselines'
    measured_on: str = ""
    tolerance: float = LEVEL_TOLERANCE  # how far a call's noise levels may lie from these
    arguments: dict[str, int | float] = field(default_factory=dict)  # of the calibrated call, for `compare` to repeat
    notes: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()  # for a user who did not get what they asked for
    # Of skipped steps: a curve for each stream. Version 2 was fitted after one for all, and 1 after a line.
    # With added noise, all but "windows" hold the clean estimate.
    predictor: Literal["curves", "curve", "line", "windows"] = "curves"
    misses: tuple[Misses, ...] = ()  # by stream, from version 3 on
    target: float | None = None  # the psnr that it was calibrated for and reached, from version 4 on
    weights_digest: str = ""  # of the models that it was measured on, likewise
    constants: tuple[float, ...] = ()  # of the predictor, likewise: a `Prior`'s, or the lead of windows

    @property
    def score(self) -> Score:
        return self.scores[0]

    @property
    def reached(self) -> float:
        """Returns the highest target that it is known to reach."""
        return self.score.reached if self.target is None else self.target

    @property
    def reached_by_rule(self) -> float:
        """Returns the same for the default rule at this cost, if that was measured."""
        return next((score for score in self.scores if score.method == RULE), self.score).reached

    @property
    def is_of_latents(self) -> bool:
        return "latents" in self.measured_on

    def check(self) -> None:
        setting = self.fitted_for
        passes = self.passes
        if not re.fullmatch(f"{FULL}[{FULL}{CONDITIONAL}{SKIPPED}]*", passes) or len(passes) != len(setting.levels):
            raise ValueError("its passes are not one for each noise level, with a full one first")
        if not all(0 < step < len(passes) and passes[step] == FULL for step in self.restarts):
            raise ValueError("it restarts at a step that does not run in full")
        if any(list(map(len, weights)) != term_counts(passes, setting.noisy) for weights in self.weights):
            raise ValueError("its weights do not match its passes")
        if any(abs(weight) > MAX_WEIGHT for weights in self.weights for row in weights for weight in row):
            raise ValueError(f"it has a weight beyond {MAX_WEIGHT}")
        counts = (1,) if self.predictor == "windows" else (0, len(Prior._fields))
        if len(self.constants) not in counts or not all(0 < abs(x) <= MAX_WEIGHT for x in self.constants):
            raise ValueError("its constants are not those of its predictor")
        if not self.scores or not all(score.each for score in self.scores) or not 0 < self.score.budget <= 1:
            raise ValueError("its budget is missing, or not above 0 and at most 1")

    def __str__(self) -> str:
        call = self.fitted_for.call
        passes = self.passes
        scales = [f"{name} {_brief(value)}" for name, value in call.items() if re.search("guidance|cfg", name)]
        loop = [f"{len(passes)} steps of {call.get('the scheduler')}", f"latents of {self.fitted_for.size}", *scales]
        counts = f"{passes.count(FULL)} computed, {passes.count(SKIPPED)} predicted"
        if CONDITIONAL in passes:
            counts += f", {passes.count(CONDITIONAL)} without the negative prompt"
        rows = [("fitted for", ", ".join(loop)), ("steps run", f"{passes}  ({counts})")]
        rows += [("PSNR against stock", self.measured_on), (f"  {self.score.method}", str(self.score))]
        for other in self.scores[1:]:
            is_ranked = self.score.is_clearly_above(other) or other.is_clearly_above(self.score)
            rows.append(
                (f"  {other.method}", str(other) if is_ranked else f"too close to rank by {len(other.each)} samples")
            )
        if self.score.worst < MAX_PSNR:
            rows.append(("good for", f"psnr={math.floor(self.reached) if self.target is None else self.target:g}"))
        return "\n".join([*(f"{label:<22}{text}" for label, text in rows), *self.notes, *self.advice])


def level_tolerance(psnr: float) -> float:
    return round(min(LEVEL_TOLERANCE * 10 ** ((AT_PSNR - psnr) / 20), MAX_TOLERANCE), 6) or 1e-6


def _standard_error(values: Sequence[float]) -> float:
    """Returns that of the mean. A few samples can agree by chance, so the usual spread counts for two more."""
    count = len(values)
    return math.sqrt((count * statistics.pvariance(values) + 2 * USUAL_SPREAD**2) / (count + 1) / count)


def _brief(value: Any) -> str:
    text = "unset" if value is None else str(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
