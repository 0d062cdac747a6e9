"""Embeds a frame from each second of a folder of videos: PyAV, then DINOv2-small."""

import sys

import numpy as np
import running

MODEL = "facebook/dinov2-small"
SUFFIXES = {".mp4", ".mov", ".mkv", ".avi", ".webm", ".m4v", ".mpg", ".mpeg"}
SIDE, CLIP_S = 224, 16
MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def clips_of(path):
    """Long videos are cut up, so that replicas can share them."""
    import av

    try:
        with av.open(path) as video:
            if not video.streams.video:
                raise ValueError("it has no picture")
            stream, seconds = video.streams.video[0], (video.duration or 0) / av.time_base
            pixels = stream.width * stream.height
    except (av.FFmpegError, ValueError) as error:
        print(f"Skipping {path}: {error}", file=sys.stderr)
        return []
    starts = range(0, max(1, int(seconds)), CLIP_S)
    ends = [*starts[1:], 2**31]
    return [
        {"path": path, "start": a, "end": b, "pixels": pixels}
        for a, b in zip(starts, ends, strict=True)
    ]


class Decode:
    def __call__(self, clips):
        for path, start, end in zip(clips["path"], clips["start"], clips["end"], strict=True):
            if frames := dict(self._frames(str(path), int(start), int(end))):
                images = np.stack(list(frames.values()))
                yield {"path": [path] * len(frames), "second": list(frames), "image": images}

    def _frames(self, path, start, end):
        import av

        try:
            with av.open(path) as video:
                stream, wanted = video.streams.video[0], start
                first = float((stream.start_time or 0) * stream.time_base)
                if start:
                    video.seek(int((first + start) / stream.time_base), stream=stream)
                for number, frame in enumerate(video.decode(stream)):
                    second = int(number / 25 if frame.time is None else frame.time - first + 1e-6)
                    if second >= end:
                        return
                    if second >= wanted:
                        wanted = second + 1
                        yield second, frame.to_ndarray(width=SIDE, height=SIDE, format="rgb24")
        except av.FFmpegError as error:
            print(f"Skipping the rest of {path}: {error}", file=sys.stderr)


class Embed:
    def __init__(self):
        import torch
        from transformers import AutoModel

        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = AutoModel.from_pretrained(MODEL).to(self.device).eval()

    def __call__(self, batch):
        import torch

        pixels = (batch["image"].astype(np.float32) / 255 - MEAN) / DEVIATION
        with torch.inference_mode():
            output = self.model(torch.from_numpy(pixels).permute(0, 3, 1, 2).to(self.device))
        vectors = output.pooler_output.cpu().numpy()
        return {"path": batch["path"], "second": batch["second"], "embedding": vectors}


def steered(paths, gpus):
    import ray.data

    from trident_flows.ray_data import adapt

    clips = [clip for path in paths for clip in clips_of(path)]
    if not clips:
        raise SystemExit("None of the files has a picture that can be read.")
    pool = ray.data.ActorPoolStrategy(min_size=1)
    frames = (
        ray.data.from_items(clips, override_num_blocks=len(clips))
        .map_batches(Decode, batch_size=1, num_cpus=1, compute=pool)
        .map_batches(Embed, batch_size=8, num_cpus=1, num_gpus=1 if gpus else 0, compute=pool)
    )
    return adapt(
        frames,
        name="videos",
        tune={Embed: {"batch_size": (1, 64)}},
        # A row is only a file's name, so its bytes say nothing of the work.
        features={Decode: lambda batch: batch["pixels"].max()},
        devices={Embed: [{"num_cpus": 1}]},
        watch=True,
    )


def make_samples(folder, count=12, seconds=16):
    """Moving stripes: small videos, then large ones."""
    import av

    for number in range(count):
        width, height = (320, 180) if number < count / 2 else (1280, 720)
        stripes = np.add.outer(np.arange(height), np.arange(width) * (number + 1)).astype(np.uint8)
        with av.open(str(folder / f"{number:03}.mp4"), "w") as video:
            stream = video.add_stream("mpeg4", rate=5, width=width, height=height)
            for tick in range(5 * seconds):
                frame = av.VideoFrame.from_ndarray(stripes + np.uint8(tick % 256), format="gray")
                video.mux(stream.encode(frame))
            video.mux(stream.encode())


if __name__ == "__main__":
    running.main(__doc__, SUFFIXES, make_samples, steered)
