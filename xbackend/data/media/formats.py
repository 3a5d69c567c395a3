"""Lists the file extensions of images, videos and captions. All are in lower case, and include the dot."""

import re

IMAGE_EXTENSIONS = (
    ".apng", ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pgm",
    ".png", ".ppm", ".tga", ".tif", ".tiff", ".webp",
)  # fmt: skip
_VIDEO_EXTENSIONS = (
    ".3gp", ".asf", ".avi", ".f4v", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf",
    ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m",
)  # fmt: skip
MEDIA_EXTENSIONS = (*IMAGE_EXTENSIONS, *_VIDEO_EXTENSIONS)

#: A regular expression that matches any one of MEDIA_EXTENSIONS.
MEDIA_EXTENSION_PATTERN = "(?:" + "|".join(map(re.escape, MEDIA_EXTENSIONS)) + ")"

#: Picture formats that cannot be decoded. Such a file is reported as a skipped sample, not as an unrelated file.
UNREADABLE_EXTENSIONS = (
    ".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2", ".exr", ".hdr", ".jxl", ".psd", ".svg", ".braw",
    ".r3d",
)  # fmt: skip

CAPTION_EXTENSIONS = (".txt", ".caption")

#: The media formats that a folder listing ignores under the older rules, `data.file_rules = 1`.
EXTENSIONS_SINCE_RULES_2 = (
    ".apng", ".heic", ".heif", ".hif", ".jp2", ".jpe", ".pgm", ".ppm", ".tga", ".asf", ".f4v", ".vob", ".y4m",
)  # fmt: skip
