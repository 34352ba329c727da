"""A video is seen as a player shows it: each frame at its own time, in its own shape."""

import re
from fractions import Fraction

import av
import numpy as np
import pytest

from glimmer_local import DoesNotFitError, GlimmerWarning, InputError, attachment, load
from glimmer_local.media.glimmer_videos import GlimmerVideos
from glimmer_local.reserve import reserve_within
from tests.support.commands import glimmer, refusal
from tests.support.videos import LEVEL_STEP, steady, write_video

# Two seconds at 30 frames a second, and then a frame every 6 s, as a screen recorder writes them.
RECORDING_MS = [*range(0, 1980, 33), *range(6000, 60_001, 6000)]


@pytest.fixture(scope="module")
def model(toy):
    with load(toy / "bf16", context=4096) as model:
        yield model


@pytest.fixture
def watch(model, monkeypatch):
    """A function that asks about a video, and returns the timestamps and the frames that the model was given."""
    texts = []
    clips = []

    def record(method, results):
        original = getattr(GlimmerVideos, method)

        def recording(*arguments):
            results.append(original(*arguments))
            return results[-1]

        monkeypatch.setattr(GlimmerVideos, method, recording)

    record("expansion", texts)
    record("pixels", clips)

    def watch(path):
        model.chat([{"role": "user", "content": [{"type": "video", "video": path}]}], max_tokens=1)
        labels = [float(label) for label in re.findall(r"Time: ([\d.]+)s", texts[-1])]
        return labels, (np.concatenate(clips) + 1) * 127.5  # [pairs, 2, 3, height, width]

    return watch


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.webm", "libvpx-vp9"), ("a.ts", "libx264"), ("a.flv", "libx264")],
)
def test_a_screen_recording_is_sampled_and_labelled_by_its_frames_own_times(watch, tmp_path, name, codec):
    labels, pairs = watch(write_video(tmp_path / name, RECORDING_MS, codec=codec))
    numbers = (pairs.mean((2, 3, 4)) / LEVEL_STEP).round().astype(int)
    assert labels == pytest.approx([RECORDING_MS[first] / 1000 for first, _ in numbers], abs=0.11)
    assert set(range(59, 70)) <= set(numbers.flat)  # every still
    assert len(labels) < 24  # but not over and over


@pytest.mark.filterwarnings("ignore::glimmer_local.GlimmerWarning")  # FFmpeg takes the join for lost packets.
def test_recordings_that_were_joined_follow_one_another(watch, tmp_path):
    """The clock starts again, and the second is half as wide."""
    parts = [write_video(tmp_path / f"{width}.ts", steady(40), (width, 56)).read_bytes() for width in (112, 56)]
    (tmp_path / "joined.ts").write_bytes(b"".join(parts))
    labels, pairs = watch(tmp_path / "joined.ts")
    assert labels[-1] > 7
    assert pairs[-1, -1, 0, 28, [10, 56, 100]] == pytest.approx([0, 39 * LEVEL_STEP, 0], abs=3)


@pytest.mark.parametrize(("name", "pixel_aspect", "width"), [("a.mp4", 2, 112), ("a.mkv", Fraction(1, 2), 28)])
def test_pixels_that_are_not_square_are_stretched(watch, tmp_path, name, pixel_aspect, width):
    _, pairs = watch(write_video(tmp_path / name, steady(4), (56, 56), pixel_aspect=Fraction(pixel_aspect)))
    assert pairs.shape[-2:] == (56, width)


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "libx264"), ("a.webm", "libvpx-vp9"), ("a.flv", "flv")])
def test_a_video_that_was_cut_short_is_read_with_a_warning(watch, tmp_path, name, codec):
    path = write_video(tmp_path / name, steady(80), codec=codec)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.warns(GlimmerWarning, match=r"is incomplete: it ends at \d\.\d s of its [78]\.\d s"):
        labels, _ = watch(path)
    assert labels[-1] < 6


def test_the_command_prints_the_warning(toy, tmp_path):
    path = write_video(tmp_path / "a.mkv", steady(80))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert f"Warning: {path} is incomplete" in glimmer("chat", "?", "--video", path, "-m", tmp_path / "absent").stderr


@pytest.mark.filterwarnings("error::glimmer_local.GlimmerWarning")
def test_sound_that_outlasts_the_picture_is_not_taken_for_a_cut(watch, tmp_path):
    labels, _ = watch(write_video(tmp_path / "a.mkv", steady(10), sound_seconds=5))
    assert labels == [0]


@pytest.mark.filterwarnings("ignore::glimmer_local.GlimmerWarning")
def test_a_frame_that_outgrows_the_memory_counted_for_it_is_refused(watch, tmp_path):
    small = write_video(tmp_path / "small.ts", steady(80))
    large = write_video(tmp_path / "large.ts", [8000, 8100], (2560, 1440))
    (tmp_path / "a.ts").write_bytes(small.read_bytes() + large.read_bytes())
    with pytest.raises(InputError, match="larger than both the first and 1920 by 1080"):
        watch(tmp_path / "a.ts")


def write_large_flv(folder):
    """FLV's headers need not state a size."""
    return write_video(folder / "a.flv", steady(2), (2560, 1440), codec="flv")


def write_understated_mkv(folder):
    path = write_video(folder / "a.mkv", steady(2), (2560, 1440))
    stated_size = b"\xb0\x82\x0a\x00\xba\x82\x05\xa0"  # Matroska's PixelWidth and PixelHeight
    assert stated_size in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(stated_size, b"\xb0\x82\x00\x40\xba\x82\x00\x24"))
    return path


@pytest.mark.parametrize("write", [write_large_flv, write_understated_mkv])
def test_a_first_frame_beyond_its_headers_is_read_once_there_is_room_for_8k(tmp_path, write):
    path = write(tmp_path)
    assert attachment("video", path)["video"].width == 2560
    with pytest.raises(DoesNotFitError, match="opening it"):
        attachment("video", path, reserve=reserve_within(500 * 2**20))


def test_too_many_frames_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("glimmer_local.media.timeline.MAX_FRAMES", 9)
    assert "limit of 9 frames" in refusal("chat", "?", "--video", write_video(tmp_path / "a.mp4", steady(10)))


def test_a_playlist_is_not_followed(tmp_path):
    write_video(tmp_path / "a.ts", steady(10))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path / 'a.ts'}\n#EXT-X-ENDLIST\n"
    (tmp_path / "a.m3u8").write_text(playlist)
    assert "not a video that glimmer can read" in refusal("chat", "?", "--video", tmp_path / "a.m3u8")


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_mirrored_video_is_shown_mirrored(tmp_path, degrees):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:16, :16] = 255
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 10, width=64, height=32)
        stream.set_display_rotation(degrees, hflip=True)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")) + stream.encode())
    shown = next(attachment("video", tmp_path / "a.mp4")["video"].frames([0]))
    assert np.abs(shown.astype(int) - np.rot90(pixels, degrees // 90)[:, ::-1]).mean() < 2
