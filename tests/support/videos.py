"""Small videos, written with PyAV."""

from fractions import Fraction

import av
import numpy as np

LEVEL_STEP = 3
ENCODER_OPTIONS = {"libx264": {"preset": "veryfast", "qp": "2"}, "libvpx-vp9": {"lossless": "1"}, "flv": {}}


def write_video(path, times_ms, size=(56, 28), codec="libx264", pixel_aspect=None, sound_seconds=0):
    """Each frame is a grey that tells its number."""
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 10, ENCODER_OPTIONS[codec])
        stream.codec_context.width, stream.codec_context.height = size
        stream.codec_context.time_base = Fraction(1, 1000)
        stream.codec_context.gop_size = 8
        if pixel_aspect:
            stream.codec_context.sample_aspect_ratio = pixel_aspect
        sound = container.add_stream("pcm_s16le", 8000, layout="mono") if sound_seconds else None
        for number, time in enumerate(times_ms):
            frame = av.VideoFrame.from_ndarray(np.full((*size[::-1], 3), LEVEL_STEP * number, np.uint8), "rgb24")
            frame.pts = time
            frame.time_base = Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound_seconds), np.int16), "s16", "mono")
            silence.sample_rate = 8000
            silence.pts = 0
            container.mux(sound.encode(silence))
    return path


def steady(frames):
    return range(0, 100 * frames, 100)
