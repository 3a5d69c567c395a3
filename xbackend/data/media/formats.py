"""Tells images, videos and captions by the endings of their file names."""

import re

IMAGE_ENDINGS = (
    ".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pgm",
    ".png", ".ppm", ".tga", ".tif", ".tiff", ".webp",
)  # fmt: skip
_VIDEO_ENDINGS = (
    ".3gp", ".asf", ".avi", ".f4v", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf",
    ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m",
)  # fmt: skip
MEDIA_ENDINGS = (*IMAGE_ENDINGS, *_VIDEO_ENDINGS)

#: A regular expression that matches any one of MEDIA_ENDINGS.
MEDIA_ENDING_PATTERN = "(?:" + "|".join(map(re.escape, MEDIA_ENDINGS)) + ")"

#: Pictures that no decoder here reads. They are reported as unusable, and not passed over as clutter.
UNREADABLE_ENDINGS = (
    ".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".exr", ".hdr", ".jxl", ".psd", ".svg", ".braw",
    ".r3d",
)  # fmt: skip

CAPTION_ENDINGS = (".txt", ".caption")

#: With `data.file_rules = 1`, these are not among a folder's images and videos.
ENDINGS_SINCE_RULES_2 = (
    ".apng", ".heic", ".heif", ".hif", ".jp2", ".jpe", ".pgm", ".ppm", ".tga", ".asf", ".f4v", ".vob", ".y4m",
)  # fmt: skip
