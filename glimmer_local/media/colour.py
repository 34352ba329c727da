"""From any of Pillow's modes and colour profiles to what a viewer shows: 8-bit sRGB on white."""

import io
from contextlib import suppress

import numpy as np
from PIL import Image, ImageCms

MAX_16_BIT = 65535
LEVELS_16_TO_8_BIT = MAX_16_BIT // 255
PROFILE_MODES = {"CMYK": "CMYK", "GRAY": "L"}  # Pillow's mode for each of ICC's colour spaces other than RGB


def srgb_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """The transform from the image's embedded profile, or None if its colours need none."""
    profile_bytes = image.info.get("icc_profile")
    if not profile_bytes:
        return None
    with suppress(ImageCms.PyCMSError, OSError):  # Viewers, too, show an image whose profile is broken.
        profile = ImageCms.ImageCmsProfile(io.BytesIO(profile_bytes))
        if "srgb" not in ImageCms.getProfileDescription(profile).lower():
            mode = PROFILE_MODES.get(profile.profile.xcolor_space.strip(), "RGB")
            return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


def to_rgb_on_white(image: Image.Image, to_srgb: ImageCms.ImageCmsTransform | None) -> Image.Image:
    if image.mode.startswith("I"):  # This is 16-bit grey, which `convert` would clip to white.
        levels = np.asarray(image).clip(0, MAX_16_BIT) / np.float32(LEVELS_16_TO_8_BIT)
        image = Image.fromarray(levels.round().astype(np.uint8))
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    colours = to_srgb.apply(image.convert(to_srgb.input_mode)) if to_srgb else image.convert("RGB")
    if alpha is None:
        return colours
    return Image.composite(colours, Image.new("RGB", image.size, "white"), alpha)
