"""Gives sound's rate, its log-mel spectrogram and its file. Waveforms are [channels, samples], from -1 to 1."""

import io
import wave
from operator import attrgetter
from typing import Any

import numpy as np
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

MELS = 64
WINDOW_SECONDS = 0.04
RANGE = 80  # in dB below stock's loudest band; what is fainter does not count
# Where pipelines keep the rate of what they return. A vocoder's comes first, since it may upsample.
RATES = (
    *("vocoder.config.output_sampling_rate", "vocoder.config.sampling_rate", "sound_tokenizer.config.sampling_rate"),
    *("sample_rate", "sampling_rate", "audio_sample_rate", "audio_sampling_rate", "vae.config.sampling_rate"),
)


def sampling_rate(pipe: Any) -> int:
    for path in RATES:
        try:
            return int(attrgetter(path)(pipe))
        except (AttributeError, TypeError):
            continue
    raise ValueError(f"cannot score the sound of {type(pipe).__name__}, since none of its parts gives a sampling rate")


def log_mel(waveform: np.ndarray, rate: int) -> np.ndarray:
    """Returns [channels, mels, frames], in dB."""
    size = max(2 ** round(np.log2(WINDOW_SECONDS * rate)), 4 * MELS)
    bands = mel_filter_bank(size // 2 + 1, MELS, 0, rate / 2, rate, norm="slaney", mel_scale="slaney")
    padded = np.pad(waveform, ((0, 0), (0, max(size - waveform.shape[1], 0))))
    window = window_function(size)
    settings = {"power": 2, "mel_filters": bands, "mel_floor": 1e-20, "log_mel": "dB", "min_value": 1e-20}
    return np.stack([spectrogram(channel, window, size, size // 4, **settings) for channel in padded])


def audible(decibels: np.ndarray, stock: np.ndarray) -> np.ndarray:
    """Returns levels from 0, for what is too faint to count, to 1 for stock's loudest band."""
    return np.maximum((decibels - stock.max()) / RANGE + 1, 0)


def as_wav(waveform: np.ndarray, rate: int) -> bytes:
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((len(waveform), 2, rate, 0, "NONE", ""))
        file.writeframes((waveform.T.clip(-1, 1) * 32767).round().astype(np.int16).tobytes())
    return content.getvalue()
