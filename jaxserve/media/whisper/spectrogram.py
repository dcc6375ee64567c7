"""Whisper's input: a log-mel spectrogram of 16 kHz sound, with a frame every 10 ms."""

import functools

import numpy as np

from jaxserve.media.transcript import RATE

SPAN, HOP, WINDOW = 400, 160, 3000  # samples in a frame, samples between frames, and frames that the model hears
DEPTH = 8.0  # powers of ten below the loudest value that still count


def spectrogram(samples: np.ndarray, mels: int) -> np.ndarray:  # int16 [samples] -> float32 [frames, mels]
    """Sound that is shorter than a window is padded with silence."""
    samples = np.pad(samples, (0, max(WINDOW * HOP - len(samples), 0)))
    spans = np.lib.stride_tricks.sliding_window_view(np.pad(samples, SPAN // 2, "reflect"), SPAN)[::HOP][:-1]
    taper, levels = (np.hanning(SPAN + 1)[:-1] / 32768).astype(np.float32), np.empty((len(spans), mels), np.float32)
    bands, firsts = _bands(mels)
    for start in range(0, len(spans), WINDOW):
        spectrum = np.fft.rfft(spans[start : start + WINDOW] * taper)
        power = spectrum.real**2 + spectrum.imag**2
        for mel, (first, band) in enumerate(zip(firsts, bands, strict=True)):  # BLAS would sum by its thread count
            levels[start : start + WINDOW, mel] = np.einsum("fb,b->f", power[:, first : first + len(band)], band)
    np.log10(np.maximum(levels, 1e-10, out=levels), out=levels)
    np.maximum(levels, levels.max() - DEPTH, out=levels)
    levels += 4
    levels /= 4
    return levels


@functools.cache
def _bands(mels: int) -> tuple[list[np.ndarray], list[int]]:
    """Slaney's triangles of equal area, without their zeros, and the first bin of each."""
    step = np.log(6.4) / 27  # the scale is linear up to 1 kHz, which is 15 on it
    scale = np.linspace(0, 15 + np.log(RATE / 2000) / step, mels + 2)
    edges = np.where(scale < 15, scale * 200 / 3, 1000 * np.exp(step * (scale - 15)))
    hertz = np.fft.rfftfreq(SPAN, 1 / RATE)
    each = [np.interp(hertz, edges[i : i + 3], [0, 2 / (edges[i + 2] - edges[i]), 0]) for i in range(mels)]
    return [np.trim_zeros(band).astype(np.float32) for band in each], [int((band > 0).argmax()) for band in each]
