import base64
import io
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from glimmer_local import load
from glimmer_local.checkpoint.folder import read_image_settings
from glimmer_local.checkpoint.locate import ALIASES
from glimmer_local.media.glimmer_images import GlimmerImages
from glimmer_local.media.orientation import TRANSPOSES
from glimmer_local.media.picture import Picture
from glimmer_local.media.pixels import FILTERS
from glimmer_local.media.tiled_images import TiledImages
from tests.support.commands import ask, chat_json, refusal


def noise(width, height, channels=3):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, channels), dtype=np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def decoded(data):
    return np.concatenate(list(Picture.open(data).strips()))


@pytest.fixture(autouse=True)
def _thin_strips(monkeypatch):
    monkeypatch.setattr("glimmer_local.media.picture.STRIP_PIXELS", 2000)


def test_glimmer_pixels_equal_those_of_transformers(small):
    import transformers

    @given(st.integers(4, 400), st.integers(4, 400), st.sampled_from([30, 64, 4096]))
    @example(100, 100, 4096)
    @example(640, 480, 4096)
    def check(width, height, cap):
        image = noise(width, height)
        expected = transformers.MuseGlimmerImageProcessor(max_image_tokens=cap)(image, return_tensors="pt")
        if len(expected["pixel_values"]) <= 4 * cap:
            pixels = GlimmerImages(read_image_settings(small), cap).pixels(Picture.open(image))[0]
            patches = pixels.unfold(1, 14, 14).unfold(2, 14, 14).permute(1, 2, 0, 3, 4)
            assert [1, *patches.shape[:2]] == expected["image_grid_thw"][0].tolist()
            torch.testing.assert_close(patches.reshape(-1, 588).repeat(1, 2), expected["pixel_values"])

    check()


@pytest.mark.hub
def test_smolvlm_tiles_and_their_text_equal_those_of_transformers(monkeypatch):
    import transformers

    monkeypatch.undo()
    reference = transformers.AutoProcessor.from_pretrained(ALIASES["smol"])
    folder = Path(huggingface_hub.hf_hub_download(ALIASES["smol"], "preprocessor_config.json")).parent

    @settings(max_examples=12)
    @given(st.integers(4, 700), st.integers(4, 700), st.sampled_from([(None, 2048), (400, 1024), (64, 512)]))
    def check(width, height, cap_and_edge):
        image, (cap, edge) = noise(width, height), cap_and_edge
        expected = reference(text="<image>", images=[image], size={"longest_edge": edge}, return_tensors="pt")
        processor, picture = TiledImages(read_image_settings(folder), 64, cap), Picture.open(image)
        assert processor.expansion(picture) == reference.decode(expected["input_ids"][0])
        assert processor.tokens(picture) == 64 * len(expected["pixel_values"][0]) <= (cap or 1088)
        torch.testing.assert_close(processor.pixels(picture), expected["pixel_values"][0])

    check()


def test_without_torchs_lanczos_the_pixels_are_nearly_the_same(small, photo, monkeypatch):
    processor, picture = GlimmerImages(read_image_settings(small), None), Picture.open(photo)
    expected = processor.pixels(picture)
    monkeypatch.setitem(FILTERS, 1, "unknown to this torch")
    assert 0 < (processor.pixels(picture) - expected).abs().max() * 127.5 < 2.01


@pytest.mark.parametrize("size", [(5000, 2), (1, 3000), (1, 1)])
def test_the_token_cap_holds_for_any_shape(small, tmp_path, size):
    noise(*size).save(tmp_path / "a.png")
    reply = chat_json("?", "-m", small, "--image", tmp_path / "a.png", "--image-max-tokens", 16, "--max-tokens", 1)
    assert reply["usage"]["image_tokens"] == (1 if size == (1, 1) else 16)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_upright(kind, orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    data = saved(noise(90, 50), kind, exif=tags)
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert expected.shape == ((90, 50, 3) if orientation > 4 else (50, 90, 3))
    assert np.array_equal(decoded(data), expected)
    assert np.array_equal(decoded(Image.open(io.BytesIO(data))), expected)


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("RGBA", (4, 4), (255, 0, 0, 128))), (255, 127, 127)),
        (saved(Image.new("LA", (4, 4), (0, 0))), (255, 255, 255)),
        (saved(Image.new("P", (4, 4), 0), transparency=0), (255, 255, 255)),
        (saved(Image.new("I;16", (4, 4), 32896)), (128, 128, 128)),
        (saved(Image.new("1", (4, 4), 1)), (255, 255, 255)),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("RGB", (4, 4), "red"), icc_profile=b"broken"), (255, 0, 0)),
        (
            saved(Image.new("RGB", (4, 4), "red"), "GIF", append_images=[Image.new("RGB", (4, 4))], save_all=True),
            (255, 0, 0),
        ),
    ],
    ids=["clear", "half-clear", "grey-clear", "palette-clear", "16-bit", "1-bit", "cmyk", "bad-profile", "animated"],
)
def test_colours_are_what_a_viewer_shows(data, colour):
    assert (decoded(data) == colour).all()


def test_an_embedded_profile_is_applied():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")  # red for blue
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "test".encode("utf-16-be"))
    assert np.allclose(decoded(saved(Image.new("RGB", (4, 4), "red"), icc_profile=swapped)), (0, 0, 255), atol=2)


def test_every_way_to_give_an_image_gives_the_same_reply(small, photo):
    url = "data:image/jpeg;base64," + base64.b64encode(photo.read_bytes()).decode()
    openai = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, *ask("?")[0]["content"]]}]
    forms = [ask("?", image) for image in (photo, str(photo), photo.read_bytes(), Image.open(photo))]

    def logprobs(messages):
        with load(small) as model:  # afresh, or the image would be found in the cache
            return model.chat(messages, max_tokens=1, logprobs=5).logprobs

    first, *others = map(logprobs, (*forms, openai))
    assert others == [first] * 4


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (None, "No such file"),
        (b"", "not an image"),
        (b"<html>", "not an image"),
        (saved(noise(200, 200), "JPEG")[:9000], "damaged"),
        (saved(noise(200, 200))[:9000], "damaged"),
        (b"P6 12000 12000 255 ", "128 megapixels"),
        (b"P6 90000 90000 255 ", "128 megapixels"),
    ],
    ids=["missing", "empty", "html", "cut-jpeg", "cut-png", "large", "huge"],
)
def test_a_bad_image_is_named_before_any_model_is_looked_for(tmp_path, content, named):
    path = tmp_path / "my photo.png"
    if content is not None:
        path.write_bytes(content)
    message = refusal("chat", "?", "--image", path, "-m", tmp_path / "absent")
    assert str(path) in message
    assert named in message


def test_each_way_of_saving_a_picture_gives_the_toy_the_same_answer(toy, tmp_path):
    import pillow_heif

    clean = Image.open(toy / "red-blue.png").convert("RGB")
    turned = {n: clean.transpose(TRANSPOSES[{6: 8, 8: 6}.get(n, n)]) if n > 1 else clean for n in range(1, 9)}
    files = {f"orientation {n}": saved(image, "JPEG", exif=_orientation(n)) for n, image in turned.items()}
    files |= {kind: saved(clean, kind) for kind in ("WEBP", "AVIF", "BMP", "TIFF")}
    files |= {"CMYK": saved(clean.convert("CMYK"), "JPEG"), "palette": saved(clean.quantize())}
    files["animation"] = saved(clean, "GIF", save_all=True, append_images=[Image.new("RGB", clean.size, "green")])
    pillow_heif.register_heif_opener()
    files |= {"HEIC": saved(clean, "HEIF"), "turned HEIC": saved(turned[6], "HEIF", exif=_orientation(6).tobytes())}
    del Image.OPEN["HEIF"]  # for glimmer to ask for again
    pairs = [(clean, data) for data in files.values()]
    half_white, hidden = clean.copy(), clean.convert("RGBA")
    half_white.paste("white", left := (0, 0, clean.width // 2, clean.height))
    hidden.paste((0, 0, 0, 0), left)
    grey = half_white.convert("L").point(lambda level: 255 * (level > 200))
    pairs += [(half_white, saved(hidden)), (grey.convert("RGB"), saved(grey))]
    pairs.append((grey.convert("RGB"), saved(Image.fromarray(np.asarray(grey).astype("u2") * 257))))
    with load(toy / "nvfp4") as model:
        for number, (twin, data) in enumerate(pairs):
            (tmp_path / "wrong.png").write_bytes(data)
            found, expected = (
                model.chat(ask("What is in this image?", one), temperature=0) for one in (tmp_path / "wrong.png", twin)
            )
            assert found.content == expected.content, number
            assert found.content.startswith("Left is "), number


def _orientation(number):
    exif = Image.Exif()
    exif[0x0112] = number
    return exif


def test_heic_without_its_extra_names_it(small, tmp_path, monkeypatch):
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    assert "[media]" in refusal("chat", "Hi", "-m", small, "--image", tmp_path / "a.heic")
