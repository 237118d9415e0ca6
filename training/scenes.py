"""The demo's training data: generated images of one subject in a landscape, with captions."""

import math
import random

import numpy as np
from PIL import Image, ImageDraw

from cfgcache.integrations.tools.demo import SIZE

Colour = tuple[int, int, int]
Points = list[tuple[float, float]]

OVERSAMPLING = 3
COLOURS: dict[str, Colour] = {
    "red": (220, 45, 45),
    "orange": (245, 140, 30),
    "yellow": (250, 220, 50),
    "green": (30, 150, 70),
    "blue": (40, 90, 220),
    "purple": (135, 60, 190),
    "pink": (250, 130, 185),
    "white": (245, 245, 245),
    "black": (25, 25, 30),
}
# The top of the sky, the horizon, the sun or moon, its height, and the light on the ground.
TIMES: dict[str, tuple[Colour, Colour, Colour, float, float]] = {
    "dawn": ((140, 165, 220), (255, 210, 190), (255, 245, 215), 0.5, 0.9),
    "noon": ((75, 155, 240), (195, 228, 252), (255, 240, 120), 0.15, 1.0),
    "dusk": ((60, 45, 115), (250, 135, 70), (255, 205, 90), 0.55, 0.7),
    "night": ((8, 12, 42), (45, 62, 115), (235, 238, 245), 0.18, 0.45),
}
GROUNDS: dict[str, Colour] = {
    "grass": (115, 185, 85),
    "sand": (230, 200, 140),
    "snow": (222, 232, 245),
    "sea": (45, 135, 180),
}
BROWN, CREAM, DARK, LAMP, GLASS = (115, 72, 42), (240, 228, 200), (55, 52, 66), (255, 225, 105), (170, 215, 240)


def _box(left: float, bottom: float, right: float, top: float) -> Points:
    return [(left, bottom), (right, bottom), (right, top), (left, top)]


def _oval(x: float, y: float, rx: float, ry: float, turn: float = 1.0) -> Points:
    angles = [2 * math.pi * turn * i / 40 for i in range(41)]
    return [(x + rx * math.cos(angle), y + ry * math.sin(angle)) for angle in angles]


def _taper(bottom: float, lower: float, top: float, upper: float) -> Points:
    return [(-lower, bottom), (lower, bottom), (upper, top), (-upper, top)]


_STAR = [
    (radius * math.sin(math.pi * i / 5), 0.45 + radius * math.cos(math.pi * i / 5))
    for i, radius in enumerate([0.55, 0.23] * 5)
]

# Polygons in a unit frame, x from the centre and y up from the ground. None takes the caption's colour.
SUBJECTS: dict[str, list[tuple[Points, Colour | None]]] = {
    "lighthouse": [
        (_taper(0, 0.2, 0.8, 0.11), CREAM),
        (_taper(0, 0.2, 0.2, 0.178), None),
        (_taper(0.4, 0.155, 0.6, 0.133), None),
        (_box(-0.1, 0.8, 0.1, 0.97), LAMP),
        (_box(-0.17, 0.77, 0.17, 0.83), DARK),
        (_taper(0.96, 0.17, 1.13, 0), None),
    ],
    "house": [
        (_box(-0.4, 0, 0.4, 0.52), None),
        (_taper(0.52, 0.52, 0.92, 0), BROWN),
        (_box(-0.28, 0, -0.08, 0.34), DARK),
        (_box(0.07, 0.18, 0.29, 0.38), LAMP),
    ],
    "tree": [
        (_box(-0.07, 0, 0.07, 0.5), BROWN),
        (_oval(0, 0.76, 0.28, 0.26), None),
        (_oval(-0.2, 0.56, 0.22, 0.2), None),
        (_oval(0.2, 0.56, 0.22, 0.2), None),
    ],
    "boat": [
        (_taper(0, 0.33, 0.2, 0.52), BROWN),
        ([(0.03, 0.26), (0.48, 0.26), (0.03, 1.0)], None),
        ([(-0.04, 0.26), (-0.38, 0.26), (-0.04, 0.82)], CREAM),
    ],
    "balloon": [
        (_taper(0.3, 0.07, 0.6, 0.29), None),
        (_oval(0, 0.78, 0.34, 0.34), None),
        (_oval(0, 0.72, 0.1, 0.4), CREAM),
        (_box(-0.09, 0.12, 0.09, 0.26), BROWN),
    ],
    "car": [
        (_box(-0.55, 0.1, 0.55, 0.35), None),
        (_taper(0.35, 0.38, 0.6, 0.22), None),
        (_taper(0.37, 0.28, 0.54, 0.17), GLASS),
        (_oval(-0.31, 0.11, 0.13, 0.13), DARK),
        (_oval(0.31, 0.11, 0.13, 0.13), DARK),
    ],
    "rocket": [
        (_taper(0.05, 0.33, 0.45, 0.12), None),
        (_box(-0.15, 0.1, 0.15, 0.78), CREAM),
        (_taper(0.78, 0.15, 1.12, 0), None),
        (_oval(0, 0.58, 0.085, 0.085), DARK),
    ],
    "mushroom": [
        (_taper(0, 0.16, 0.45, 0.11), CREAM),
        (_oval(0, 0.42, 0.48, 0.45, turn=0.5), None),
        (_oval(-0.2, 0.57, 0.08, 0.08), CREAM),
        (_oval(0.15, 0.67, 0.09, 0.09), CREAM),
    ],
    "circle": [(_oval(0, 0.42, 0.42, 0.42), None)],
    "square": [(_box(-0.37, 0, 0.37, 0.74), None)],
    "triangle": [(_taper(0, 0.48, 0.85, 0), None)],
    "star": [(_STAR, None)],
}


def scene(seed: int) -> tuple[np.ndarray, str]:
    """A uint8 [SIZE, SIZE, 3] image, and a caption that names some of what is in it."""
    rng = random.Random(seed)
    colour, subject, ground, time = (rng.choice(list(table)) for table in (COLOURS, SUBJECTS, GROUNDS, TIMES))
    phrases = [
        f"{rng.choice(['a', 'a', 'an', 'the', ''])} {colour * (rng.random() < 0.8)} {subject * (rng.random() < 0.95)}",
        f"{rng.choice(['on the', 'in the', 'on', 'at', ''])} {ground}" * (rng.random() < 0.65),
        f"{rng.choice(['at', 'at', 'in the', ''])} {time}" * (rng.random() < 0.7),
    ]
    if rng.random() < 0.3:
        rng.shuffle(phrases)
    return draw(rng.getrandbits(32), colour, subject, ground, time), " ".join(" ".join(phrases).split())


def draw(seed: int, colour: str, subject: str, ground: str, time: str) -> np.ndarray:
    rng = random.Random(seed)
    side = SIZE * OVERSAMPLING
    top, low, sun, sun_y, light = TIMES[time]
    horizon = rng.uniform(0.62, 0.72)
    blend = np.clip(np.linspace(0, 1 / horizon, side), 0, 1)[:, None, None]
    sky = (np.array(top) * (1 - blend) + np.array(low) * blend).astype(np.uint8)
    image = Image.fromarray(sky).resize((side, side))

    def fill(points: Points, shade: Colour, brightness: float = 1.0) -> None:
        lit = tuple(int(channel * brightness) for channel in shade)
        ImageDraw.Draw(image).polygon([(x * side, y * side) for x, y in points], lit)

    fill(_oval(rng.choice([0.15, 0.85]) + rng.uniform(-0.04, 0.04), sun_y, 0.075, 0.075), sun)
    for level, brightness in ((horizon, 0.85), (horizon + 0.09, 1.0)):
        swell, phase = 0 if ground == "sea" else 0.03, rng.uniform(0, 2 * math.pi)
        ridge = [(i / 32, level + swell * math.sin(phase + i / 5)) for i in range(33)]
        fill([*ridge, (1, 1), (0, 1)], GROUNDS[ground], light * brightness)
    centre, base, size = rng.uniform(0.4, 0.6), rng.uniform(0.84, 0.9), rng.uniform(0.55, 0.68)
    for points, shade in SUBJECTS[subject]:
        fill([(centre + x * size, base - y * size) for x, y in points], shade or COLOURS[colour])
    return np.asarray(image.reduce(OVERSAMPLING))
