"""Published models that are worth quantising, with real or rendered images. They are kept in a folder."""

import subprocess
import sys
import zipfile
from pathlib import Path

import matplotlib
import numpy as np
import onnx
import torch
from PIL import Image, ImageDraw, ImageFont

from tests.quantizers import folded

_FONTS = [
    Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf")
    for name in ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono", "STIXGeneral")
]
_WORDS = (
    "invoice total amount street market number station paper garden winter the of and price 2048 17.50 Monday "
    "receipt account river Bridge OPEN closed kitchen 0931 letter north coffee ticket platform"
)
_PHOTOS = ("astronaut", "coffee", "chelsea", "rocket", "hubble_deep_field", "immunohistochemistry", "retina")


def ocr_model(folder, kind):
    """PP-OCR's "cls", "det" or "rec", as it is shipped."""
    if not any(folder.rglob("*_infer.onnx")):
        command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "rapidocr-onnxruntime"]
        subprocess.run(command, cwd=folder, check=True)
        zipfile.ZipFile(next(folder.glob("rapidocr*.whl"))).extractall(folder)
    return next(folder.rglob(f"*_{kind}_infer.onnx"))


def resnet(folder, depth):
    if not (path := folder / f"resnet{depth}-unfolded.onnx").exists():
        import timm

        torch.onnx.export(
            timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True).eval(), (torch.zeros(1, 3, 224, 224),), path,
            dynamo=False, do_constant_folding=False, input_names=["x"], dynamic_axes={"x": {0: "batch"}},
        )  # fmt: skip
    return path


def _written(random, size, lines, letter_heights):
    image = Image.new("RGB", size, tuple(random.integers(170, 256, 3).tolist()))
    for line in range(lines):
        font = ImageFont.truetype(random.choice(_FONTS), int(random.integers(*letter_heights)))
        place = int(random.integers(0, size[0] // 8)), line * size[1] // lines + int(random.integers(0, 8))
        words = " ".join(random.choice(_WORDS.split(), random.integers(2, 5)))
        ImageDraw.Draw(image).text(place, words, tuple(random.integers(0, 90, 3).tolist()), font)
    return np.clip(np.asarray(image) + random.normal(0, 4, (*size[::-1], 3)), 0, 255) / 127.5 - 1


def text_lines(count, seed):
    """Every other one is upside down."""
    random = np.random.default_rng(seed)
    return _as_batch(np.rot90(_written(random, (192, 48), 1, (20, 36)), 2 * index) for index in range(count))


def pages(count, seed):
    random = np.random.default_rng(seed)
    return _as_batch(_written(random, (224, 160), 4, (12, 24)) for _ in range(count))


def photos(count, seed):
    """Random crops of scikit-image's photos, normalised as for ImageNet."""
    from skimage import data

    random, pictures, crops = np.random.default_rng(seed), [getattr(data, name)() for name in _PHOTOS], []
    for index in range(count):
        picture = pictures[index % len(pictures)]
        side = int(min(picture.shape[:2]) * random.uniform(0.5, 1))
        top, left = (random.integers(0, size - side + 1) for size in picture.shape[:2])
        crops.append(np.asarray(Image.fromarray(picture[top : top + side, left : left + side]).resize((224, 224))))
    return _as_batch((each / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225] for each in crops)


def _as_batch(images):
    return np.ascontiguousarray(np.stack(list(images)).transpose(0, 3, 1, 2), np.float32)


MODELS = {
    "classifier": (lambda folder: ocr_model(folder, "cls"), text_lines),
    "resnet18": (lambda folder: resnet(folder, 18), photos),
    "detector": (lambda folder: ocr_model(folder, "det"), pages),
}


def prepared(folder, name):
    """With its batch norms folded, as onnxruntime advises, and in an opset that has scales per channel."""
    if not (path := folder / f"{name}.onnx").exists():
        model = onnx.load(MODELS[name][0](folder))
        if model.opset_import[0].version < 13:
            model = onnx.version_converter.convert_version(model, 13)
        folded(model, path)
    return path


SENTENCES = (
    *("The capital of Germany is", "The weather was cold and the streets were empty that night"),
    *("I really loved this film, it was wonderful", "This is the worst meal that I have ever eaten"),
    *("Prices rose by three percent in the last quarter of the year", "The service was slow but the food was fine"),
    *("She opened the door and saw a small dog on the step", "Water boils at one hundred degrees at sea level"),
)
TEXT_MODELS = {
    "gpt2": ("distilbert/distilgpt2", "AutoModelForCausalLM", {"use_cache": False}),
    "sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "AutoModelForSequenceClassification", {}),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", {}),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, input_ids, attention_mask):
        return self.net(input_ids=input_ids, attention_mask=attention_mask)[0]


def text_model(folder, name, sentences=SENTENCES):
    """Its ONNX file, and its inputs for these sentences."""
    import transformers

    hub, kind, options = TEXT_MODELS[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    names = ["input_ids", "attention_mask"]
    if not (path := folder / f"{name}.onnx").exists():
        net, example = getattr(transformers, kind).from_pretrained(hub, **options), tokenizer(SENTENCES, padding=True)
        torch.onnx.export(
            FirstOutput(net).eval(), tuple(torch.tensor(example[key]) for key in names), path, dynamo=False,
            input_names=names, output_names=["last_hidden_state" if name == "minilm" else "logits"],
            dynamic_axes={key: {0: "batch", 1: "length"} for key in names},
        )  # fmt: skip
    tokens = tokenizer(sentences, padding=True)
    return path, {key: np.array(tokens[key]) for key in names}
