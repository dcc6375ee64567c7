"""Decodes and encodes sound, from standard input to standard output. `sound.py` starts it."""

import contextlib
import io
import sys
from typing import Any

import av

from jaxserve.media.confined import receive, refuse, send, work

MAX_SECONDS = 2 * 3600
# Not playlists, which would make FFmpeg open the files and URLs that they name.
CONTAINERS = "wav,w64,mp3,flac,ogg,mov,matroska,aac,aiff,caf,au,amr,asf,mpeg,avi"
CODECS = {"mp3": ("mp3", "libmp3lame"), "opus": ("ogg", "libopus"), "aac": ("adts", "aac"), "flac": ("flac", "flac")}


def read(rate: int) -> None:
    too_long, room = f"is longer than the limit of {MAX_SECONDS} s; split it", MAX_SECONDS * rate
    options = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none"}
    resampler: Any = None
    form, count = None, 0

    def put(frame: Any) -> None:
        nonlocal count
        for each in resampler.resample(frame) if resampler else ():
            if (count := count + each.samples) > room:
                refuse(too_long)
            sys.stdout.buffer.write(bytes(each.planes[0])[: 2 * each.samples])

    try:
        with av.open(io.BytesIO(sys.stdin.buffer.read()), "r", options=options, metadata_errors="ignore") as file:
            if not file.streams.audio:
                refuse("has no sound track")
            guessed = file.format.name in ("mp3", "aac")  # from the first frames' bit rate
            if not guessed and (file.duration or 0) > MAX_SECONDS * av.time_base:
                refuse(too_long)
            for packet in file.demux(file.streams.audio[0]):
                with contextlib.suppress(av.InvalidDataError):  # a recording that was cut off, or a tag at its end
                    for frame in packet.decode():
                        if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
                            put(None)
                            resampler = av.AudioResampler("s16", "mono", rate)
                        frame.pts = None
                        put(frame)
            put(None)
    except (av.FFmpegError, OSError, ValueError):
        refuse("is damaged, or is none of WAV, MP3, M4A, MP4, FLAC, Ogg, WebM, AAC and AIFF")
    if not count:
        refuse("holds no sound")


class Sink:
    """It cannot seek, so that a muxer writes a stream."""

    def __init__(self) -> None:
        self.data = bytearray()

    def write(self, data: bytes) -> int:
        self.data += data
        return len(data)


def write(rate: int, kind: str, wanted: int) -> None:
    """Answers each part, and the empty last one, with the bytes that are ready."""
    container, codec = CODECS.get(kind, ("wav" if kind == "wav" else "s16le", "pcm_s16le"))
    sink, source, out = Sink(), sys.stdin.buffer, sys.stdout.buffer
    file: Any = av.open(
        sink, "w", container, options={"flush_packets": "1", "page_duration": "100000", "fflags": "bitexact"}
    )
    stream, size = file.add_stream(codec, rate=wanted, layout="mono"), 1
    while size:
        samples, frame = receive(source), None
        if size := len(samples):
            frame = av.AudioFrame("s16", "mono", size // 2)
            frame.planes[0].update(samples)
            frame.sample_rate = rate
        file.mux(stream.encode(frame))
        if not size:
            file.close()
        send(out, bytes(sink.data))
        sink.data.clear()


def main(mode: str, rate: str, kind: str = "", wanted: str = "0") -> None:
    return read(int(rate)) if mode == "read" else write(int(rate), kind, int(wanted))


if __name__ == "__main__":
    work(main)
