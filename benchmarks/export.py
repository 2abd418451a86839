"""Writes a workload's ONNX file and data. Only this and its networks need PyTorch."""

import csv
import re
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from examples.demo.photos import calibration_pixels

from .networks import NETWORKS, untrained

Arrays = dict[str, np.ndarray]

TOKENS, CALIBRATION_SAMPLES, MOST_SAMPLES = 128, 100, 1000
_IMAGENET = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
_SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_WHISPER, _RATE = "openai/whisper-tiny", 16000
_LARGE_SAMPLES = 32  # of inputs that are large
_VISION = {"resnet50": "microsoft/resnet-50", "vit": "google/vit-base-patch16-224"}


def export(name: str, path: Path, batch: int, photos: Path | None, sentences: Path | None) -> None:
    if name == "minilm":  # A published file, with dynamic axes, and LayerNorm and GELU in pieces.
        data = _tokens("sentence-transformers/all-MiniLM-L6-v2", sentences, "token_type_ids")
        model = None
    elif name == "whisper":
        features = transformers.AutoFeatureExtractor.from_pretrained(_WHISPER)
        data = {"mel": features(_hums(), sampling_rate=_RATE, return_tensors="np").input_features}
        model = transformers.AutoModel.from_pretrained(_WHISPER).encoder
    elif name in NETWORKS:
        pixels, size = (_photos(photos) - _IMAGENET[0]) / _IMAGENET[1], NETWORKS[name][1]
        is_large = size != pixels.shape[2:]
        chosen = torch.tensor(pixels[: _LARGE_SAMPLES if is_large else None], dtype=torch.float32)
        resized = torch.nn.functional.interpolate(chosen, size)
        data, model = {"pixels": resized.numpy()}, untrained(name, resized[: 4 if is_large else 32])
    elif name == "distilbert":
        data = _tokens(_SST2, sentences)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(_SST2)
    else:
        mean, deviation = (0.5, 0.5) if name == "vit" else _IMAGENET
        data = {"pixels": ((_photos(photos) - mean) / deviation).astype("float32")}
        model = transformers.AutoModelForImageClassification.from_pretrained(_VISION[name])

    order = np.random.default_rng(0).permutation(len(next(iter(data.values()))))
    parts = np.split(order, [min(CALIBRATION_SAMPLES, len(order) // 2)])
    for suffix, rows in zip((".calib.npz", ".eval.npz"), parts, strict=True):
        np.savez(
            path.with_suffix(suffix), allow_pickle=False, **{k: v[rows] for k, v in data.items()}
        )
    draft = path.with_suffix(".draft")
    if model is None:
        shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), draft)
    else:
        example = tuple(torch.tensor(array[:batch]) for array in data.values())
        names = {"input_names": list(data), "output_names": ["logits"]}
        torch.onnx.export(
            _Logits(model).eval(), example, draft, external_data=False, verbose=False, **names
        )
    draft.replace(path)


class _Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        result = self.model(*inputs)
        return result if isinstance(result, torch.Tensor) else result[0]


def _hums() -> list[np.ndarray]:
    """Clips of 20 s with a voice's harmonics and rhythm. They serve to time a speech model."""
    seconds, clips = np.arange(20 * _RATE) / _RATE, []
    for pitch, pace in np.random.default_rng(0).uniform((90, 2), (250, 5), (_LARGE_SAMPLES, 2)):
        phase = 2 * np.pi * np.cumsum(pitch * (1 + np.sin(pace * seconds) / 5)) / _RATE
        voice = sum(np.sin(n * phase) / n for n in range(1, 20))
        clips.append((voice * np.sin(np.pi * pace * seconds) ** 2 / 4).astype("float32"))
    return clips


def _photos(folder: Path | None) -> np.ndarray:
    """From 0 to 1. Without a folder, they are views of scikit-image's photos."""
    if folder is None:
        return np.concatenate(list(calibration_pixels())) * _IMAGENET[1] + _IMAGENET[0]
    files = sorted(f for f in folder.rglob("*") if f.suffix.lower() in (".jpg", ".jpeg", ".png"))
    squares = [ImageOps.fit(Image.open(f).convert("RGB"), (224, 224)) for f in files[:MOST_SAMPLES]]
    return np.stack(list(map(np.asarray, squares))).transpose(0, 3, 1, 2) / 255


def _tokens(tokenizer: str, file: Path | None, *more: str) -> Arrays:
    """Without a file, the sentences come from Python's own help."""
    if file is None:
        texts = re.findall(r"[A-Z][\w ,]{40,200}\.", " ".join(" ".join(topics.values()).split()))
    else:
        with file.open(encoding="utf-8-sig", newline="") as lines:
            rows = list(csv.reader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))
        texts = [max(row, key=len) for row in rows[file.suffix == ".tsv" :] if row]
    tokens = transformers.AutoTokenizer.from_pretrained(tokenizer)(
        texts[:MOST_SAMPLES],
        padding="max_length",
        truncation=True,
        max_length=TOKENS,
        return_tensors="np",
    )
    return {name: tokens[name] for name in ("input_ids", "attention_mask", *more)}
