import sys

import av
import numpy as np
import pytest
import transformers

from benchmarks.process import GLIMMER, measured
from glimmer_local import load
from glimmer_local.media.video import Video
from tests.support import oracle
from tests.support.commands import chat_json, glimmer, refusal


def write_clip(path, frames, size=(176, 120), fps=10, codec="libx264", turns=0, **options):
    """A bar that moves across a gradient whose colour changes, with a key frame every 7."""
    width, height = size
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, fps, {"crf": "0", "preset": "veryfast"} if turns else {})
        (stream.width, stream.height), stream.codec_context.gop_size = size[:: -1 if turns % 2 else 1], 7
        if turns:
            stream.set_display_rotation(90 * turns)
        for number in range(frames):
            pixels = np.zeros((height, width, 3), np.uint8)
            pixels[..., 0], pixels[..., 1] = np.linspace(0, 255, height)[:, None], 5 * number % 256
            pixels[:, 3 * number % width :][:, :12, 2] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.rot90(pixels, -turns).copy(), "rgb24")))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize(("frames", "size"), [(63, (176, 120)), (3, (56, 84)), (12, (640, 360))])
def test_a_clip_matches_transformers(toy, tmp_path, frames, size):
    clip, reference = write_clip(tmp_path / "clip.mp4", frames, size), oracle.pretrained(toy / "bf16", vision=True)
    processor = reference.processor
    pixels, metadata = transformers.video_utils.load_video(str(clip), backend="pyav")
    messages = [{"role": "user", "content": [{"type": "video"}, {"type": "image"}, {"type": "text", "text": "What?"}]}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(
        text=text,
        videos=[pixels],
        images=[str(toy / "red-blue.png")],
        video_metadata=[metadata],
        add_special_tokens=False,
        return_tensors="pt",
    )
    inputs.pop("video_metadata", None)
    flags = "--video", clip, "--image", toy / "red-blue.png", "--dtype", "float32", "--kv-cache", "exact"
    assert (
        reference.error(inputs, chat_json("What?", "-m", toy / "bf16", *flags, "--max-tokens", 8, "--logprobs", 20))
        < 2e-3
    )


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4"), ("a.ts", "libx264")],
)
def test_skipping_ahead_finds_the_same_frames_as_decoding_all(tmp_path, name, codec):
    path, numbers = write_clip(tmp_path / name, 40, codec=codec), [0, 6, 7, 8, 8, 20, 33, 39]
    with av.open(path) as container:
        expected = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    video = Video.open(path)
    assert (video.frame_count, video.fps) == (40, 10)
    for some in (numbers, numbers[5:]):
        assert all(
            np.array_equal(frame, expected[number]) for number, frame in zip(some, video.frames(some), strict=True)
        )


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_rotation_is_applied(tmp_path, turns):
    upright, turned = (Video.open(write_clip(tmp_path / f"{n}.mp4", 3, turns=n)) for n in (4, turns))
    assert (turned.width, turned.height) == (176, 120)
    assert np.abs(next(turned.frames([2])).astype(int) - next(upright.frames([2]))).mean() < 2


def test_one_frame_is_paired_with_itself(toy, tmp_path):
    clip = write_clip(tmp_path / "a.mp4", 1, (56, 84))
    assert chat_json("?", "-m", toy / "bf16", "--video", clip, "--max-tokens", 1)["usage"]["image_tokens"] == 2 * 3


def test_a_gguf_says_what_it_does_instead(toy, tmp_path):
    result = glimmer(
        "chat",
        "?",
        "-m",
        toy / "gguf" / "toy-F16.gguf",
        "--video",
        write_clip(tmp_path / "a.mp4", 63),
        "--max-tokens",
        1,
    )
    assert (result.exit_code, result.stderr.count("each pair of frames is averaged")) == (0, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the kernel's peak")
@pytest.mark.slow
def test_a_clip_ten_times_as_long_takes_no_more_memory(toy, tmp_path):
    """Both are beyond 1,152 tokens, so that they run the same kernels."""

    def peak_bytes(seconds):
        clip = write_clip(tmp_path / f"{seconds}.mp4", 2 * seconds, (640, 360), fps=2)
        flags = "--max-tokens", 2, "--context", "8K", "--vram-budget", "1300MB"
        finished, peak = measured([*GLIMMER, "chat", "?", "-m", toy / "bf16", "--video", clip, *flags])
        assert finished.returncode == 0, finished.stderr
        return peak

    load(toy / "bf16").close()  # so that neither run has to compile
    assert peak_bytes(100) < 1.03 * peak_bytes(10)


def test_a_bad_video_is_named(toy, small, tmp_path, monkeypatch):
    def refused(path):
        return refusal("chat", "?", "-m", toy / "bf16", "--video", path)

    whole = write_clip(tmp_path / "whole.mp4", 40, movflags="faststart").read_bytes()
    (tmp_path / "cut.mp4").write_bytes(whole[: len(whole) * 2 // 3])
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile whole.mp4\n")
    for name in ("cut.mp4", "list.mp4", "missing.mp4"):
        assert name in refused(tmp_path / name)
    monkeypatch.setitem(sys.modules, "av", None)
    assert "[media]" in refused(tmp_path / "whole.mp4")


def test_a_video_whose_title_is_not_utf_8_is_read(toy, tmp_path):
    """`.ci/smoke.py` does the same with the oldest and the newest PyAV."""
    clip = write_clip(tmp_path / "clip.mkv", 4, codec="mpeg4")
    clip.write_bytes(clip.read_bytes().replace(b"Lavf", b"L\xe9vf"))
    reply = chat_json("What?", "-m", toy / "nvfp4", "--video", clip, "--max-tokens", 1)
    assert reply["usage"]["image_tokens"] > 0
