"""Each option that the configuration takes is read from it."""

from bndiag.judge.decision import policy_from
from bndiag.options.configuration import find_configuration, settings_from
from bndiag.options.settings import OPTIONS

EVERY_KEY = """
model = "model.onnx"
models = ["a.onnx", "exports/"]
baseline = "bndiag-baseline.json"
input = "photos.npy"
text = ["A sentence.", "texts.txt"]
image = { size = "224x224", mean = [0.485, 0.456, 0.406] }
shape = "1x3x224x224"
seed = 7
batch-size = 8
ref = "tf_outputs.npz"
actual = "cpp_dump/"
map = { dense_1 = "logits", debug = "" }
outputs = ["logits"]
device = "cpu"
backend = "onnxruntime"
provider = "CPU"
layout = "channels-last"
precision = "fp16"
tolerance = 1e-5
labels = "classes.npy"
metric = "my_scores:f1"
max-drop = 0.005
thorough = true
vary = false
source = "weights.safetensors"
assume-epsilon = 1e-3
factory = "my_net:build"
weights = "ema"
ref-factory = "my_net:build"
ref-weights = "ema"
ref-precision = "fp16"
ref-backend = "torch"
jobs = 4
static = true
fail-on = "warning"
strict = true
ignore = [{ rule = "cancellation", layer = "bn1", reason = "the channel is unused" }]
allow-no-batch-norm = true
"""


def test_every_key_is_read(tmp_path):
    (tmp_path / "bndiag.toml").write_text(EVERY_KEY)
    configuration = find_configuration(tmp_path / "bndiag.toml")
    keys = {name.replace("_", "-") for name, option in OPTIONS.items() if option.configured}
    assert (configuration.defaults.keys(), len(configuration.models)) == (keys, 3)
    assert policy_from(configuration.defaults, {}).strict
    assert settings_from({}, configuration.defaults).max_drop == 0.005
