"""Recording one episode's frames as a GIF or an MP4."""

import io
import logging
import math
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from simmaster.errors import ConfigError, RunError, brief, require
from simmaster.files import FilePath, check_output, write_output

_DEFAULT_FPS = 30.0
_FASTEST_GIF = 50  # Frames a second. Browsers slow a faster one down.
_GIF_PIXELS = 500_000_000  # A GIF is held in RAM until its end, at a byte a pixel.
_SMALLEST_SIDE = 160


class Clip:
    """One episode's frames, as a GIF or, with the `suffix` ".mp4", a video. It keeps up to `most_steps` of them."""

    def __init__(self, suffix: str = ".gif", most_steps: float = math.inf, longest_side: float = math.inf) -> None:
        self._kind = _Mp4 if suffix == ".mp4" else _Gif
        self._steps_left, self._longest_side = most_steps, longest_side
        self._writer: _Gif | _Mp4 | None = None

    def finish(self) -> bytes | None:
        """Return the file's contents, or None if there has been no frame."""
        return None if self._writer is None else self._writer.finish()

    def add(self, render: Callable[[], Any], metadata: Mapping[str, Any], ended: bool) -> None:
        """Append the frame from `render()`. `ended` marks the episode's last frame, and later calls are ignored."""
        if self._steps_left <= 0:
            return
        self._steps_left = 0 if ended else self._steps_left - 1
        try:
            rendered = render()
        except NotImplementedError:
            rendered = None
        if rendered is None and self._writer is not None:
            return
        frame = _as_picture(rendered)
        if self._writer is None:
            zoom = min(max(1, _SMALLEST_SIDE // min(frame.size)), self._longest_side / max(frame.size))
            size = (math.ceil(frame.width * zoom), math.ceil(frame.height * zoom))
            self._writer = self._kind(size, float(metadata.get("render_fps") or _DEFAULT_FPS))
        is_shrunk = self._writer.size[0] < frame.width
        self._writer.add(frame.resize(self._writer.size, Image.Resampling["BOX" if is_shrunk else "NEAREST"]))


class Video(Clip):
    """Collects frames inside a `with` block, and writes the file when that ends without an exception."""

    def __init__(self, file: FilePath) -> None:
        self._path = check_output(file, (".gif", ".mp4"))
        if (suffix := self._path.suffix.lower()) == ".mp4":
            require("An MP4 video", "video", {"imageio_ffmpeg": "imageio-ffmpeg"})
        super().__init__(suffix)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if (data := self.finish()) is not None and error is None:
            write_output(self._path, data)


def _as_picture(rendered: Any) -> Image.Image:
    frame: NDArray[Any] = np.asarray(rendered)
    frame = frame[..., 0] if frame.ndim == 3 and frame.shape[2] == 1 else frame
    if frame.dtype.kind not in "iuf" or frame.ndim < 2 or frame.shape[2:] not in ((), (3,), (4,)):
        raise ConfigError(
            f"a video needs render() to give a picture, [height, width, 3], but it gave {brief(rendered)}. "
            "The environment, or the function that builds it, must take the argument render_mode='rgb_array'. "
            "If it cannot draw, leave the video out."
        )
    scaled = frame * 255 if frame.dtype.kind == "f" and frame.max() <= 1 else frame
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8)).convert("RGB")


class _Gif:
    def __init__(self, size: tuple[int, int], fps: float) -> None:
        self.size, self._stride = size, math.ceil(fps / _FASTEST_GIF)
        self._milliseconds = 1000 * self._stride / fps
        self._room = _GIF_PIXELS // math.prod(size)
        self._frames: list[Image.Image] = []
        self._seen = 0

    def add(self, frame: Image.Image) -> None:
        if self._seen == self._room * self._stride:
            logging.getLogger("simmaster").warning("the GIF ends after %d steps. An MP4 has no limit.", self._seen)
        if self._seen % self._stride == 0 and len(self._frames) < self._room:
            self._frames.append(frame.quantize(method=Image.Quantize.FASTOCTREE))
        self._seen += 1

    def finish(self) -> bytes:
        # A GIF counts in hundredths of a second, so round the times, and not each duration.
        times = np.round(np.arange(len(self._frames) + 1) * self._milliseconds, -1)
        first, *rest = self._frames
        durations = np.diff(times).tolist() if rest else self._milliseconds
        first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=durations, loop=0)
        return file.getvalue()


class _Mp4:
    def __init__(self, size: tuple[int, int], fps: float) -> None:
        import imageio_ffmpeg

        self.size = (size[0] + size[0] % 2, size[1] + size[1] % 2)  # As H.264 needs.
        self._folder = tempfile.TemporaryDirectory()
        self._file = Path(self._folder.name, "video.mp4")
        self._encoder = imageio_ffmpeg.write_frames(self._file, self.size, fps=fps, quality=7, macro_block_size=2)
        self._encoder.send(None)

    def add(self, frame: Image.Image) -> None:
        self._encoder.send(frame.tobytes())

    def finish(self) -> bytes:
        with self._folder:
            self._encoder.close()
            if not self._file.exists():
                raise RunError("ffmpeg wrote no video.")
            return self._file.read_bytes()
