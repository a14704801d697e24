"""Keras models and files, against Keras's own predictions and against PyTorch twins."""

import importlib.util
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import feint
from feint.errors import FeintError
from feint.models.keras import _import_keras
from feint.models.load import load_model
from feint.runs.fingerprints import of_model

EPS = 4 / 255
PIXELS = np.random.default_rng(0).integers(0, 256, (24, 6, 6, 3), np.uint8)


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    """Imported as Feint does it for a user whose default backend is not installed."""
    if importlib.util.find_spec("keras") is None:
        pytest.skip("needs Keras")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        patch.setenv("KERAS_BACKEND", "tensorflow")
        module = _import_keras()
        assert os.environ["KERAS_BACKEND"] == "tensorflow"
        yield module


def twins(keras):
    """A PyTorch network, and the same in Keras with channels last, dropout and a steep softmax."""
    torch.manual_seed(0)
    conv, head, layers = nn.Conv2d(3, 8, 6), nn.Linear(8, 2), keras.layers
    conv.weight.data -= conv.weight.data.mean((1, 2, 3), keepdim=True)
    head.weight.data[1], head.bias.data[:] = head.weight.data[0].flip(0), 0
    body = [layers.Conv2D(8, 6, activation="relu"), layers.Flatten(), layers.Dropout(0.5)]
    top = [layers.Dense(2), layers.Rescaling(1e4), layers.Softmax()]
    model = keras.Sequential([keras.Input((6, 6, 3)), *body, *top])
    weights = conv.weight.permute(2, 3, 1, 0), conv.bias, head.weight.T, head.bias
    model.set_weights([one.detach().numpy() for one in weights])
    return nn.Sequential(conv, nn.ReLU(), nn.Flatten(), head), model


@pytest.fixture(scope="module")
def saved(keras, tmp_path_factory):
    """A folder with `model.keras` and its pictures, and the PyTorch twin's audit of them."""
    home, (twin, model) = tmp_path_factory.mktemp("saved"), twins(keras)
    model.save(home / "model.keras")
    for at, label in enumerate(model.predict(PIXELS / 255, verbose=0).argmax(1)):
        (home / "pictures" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(PIXELS[at]).save(home / "pictures" / str(label) / f"{at}.png")
    result = feint.audit(twin, home / "pictures", eps=EPS, device="cpu")
    assert result.clean_accuracy == 1 and 0.1 < result.robust_accuracy < 0.9
    return home, result


def test_a_file_has_its_twins_survivors_and_is_verified_and_resumed(keras, saved, tmp_path):
    home, twin = saved
    result = feint.audit(home / "model.keras", home / "pictures", eps=EPS, out=tmp_path)
    assert result.verdict == "measured" and torch.equal(result.robust, twin.robust)
    assert feint.verify(tmp_path, home / "model.keras", home / "pictures")
    again = feint.audit(home / "model.keras", home / "pictures", eps=EPS, out=tmp_path)
    assert again.cost.seconds == pytest.approx(result.cost.seconds, abs=0.01)


def test_the_jax_backend_gives_the_same_survivors_and_fingerprint(keras, saved):
    pytest.importorskip("jax")
    home, twin = saved
    script = (
        "import feint, keras; model = keras.saving.load_model('model.keras');"
        f"result = feint.audit(model, 'pictures', eps={EPS}, out='on_jax');"
        "print(result.verdict, result.robust.tolist(), result.fingerprints['weights'])"
    )
    run = subprocess.run(
        [sys.executable, "-c", script],
        cwd=home,
        env=os.environ | {"KERAS_BACKEND": "jax"},
        capture_output=True,
        text=True,
    )
    weights = of_model(load_model(home / "model.keras"))["weights"]
    assert run.stdout.strip() == f"measured {twin.robust.tolist()} {weights}", run.stderr


def test_a_recording_gives_what_keras_does_at_any_batch_size(keras):
    layers, entry = keras.layers, keras.Input((8, 8, 3))
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, 2, "same")(layers.RandomFlip()(entry)))
    x = layers.MaxPooling2D()(x + layers.DepthwiseConv2D(3, 1, "same", activation="elu")(x))
    x = layers.LayerNormalization()(layers.Reshape((4, 4))(x))
    x = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 4)(x, x))
    model = keras.Model(entry, layers.Dense(3)(x))
    module = load_model(model).module
    for size in (2, 1, 11):
        x = torch.rand(size, 8, 8, 3, requires_grad=True)
        ours, theirs = module(x), model(x, training=False)
        gradients = (torch.autograd.grad(out.sin().sum(), x)[0] for out in (ours, theirs))
        assert torch.allclose(ours, theirs, atol=1e-5) and torch.allclose(*gradients, atol=1e-5)
    assert module.replays()
    assert torch.allclose(pickle.loads(pickle.dumps(module))(x), theirs, atol=1e-5)


def test_dropout_that_is_kept_on_stays_random(keras):
    entry = keras.Input((64,))
    module = load_model(keras.Model(entry, keras.layers.Dropout(0.5)(entry, training=True))).module
    assert not torch.equal(module(torch.ones(2, 64)), module(torch.ones(2, 64)))


def test_a_fingerprint_follows_weights_and_layers_but_not_their_names(keras):
    first, second = twins(keras)[1], twins(keras)[1]
    before = of_model(load_model(first))
    assert of_model(load_model(second)) == before
    second.layers[-2].scale = 2.0
    second.set_weights([one + 1e-6 for one in second.get_weights()])
    assert not of_model(load_model(second)).items() & before.items()


def test_a_lambda_layer_needs_trust(keras, tmp_path):
    double = keras.layers.Lambda(lambda x: 2 * x, output_shape=(2,), name="double")
    keras.Sequential([keras.Input((2,)), keras.Sequential([double])]).save(tmp_path / "m.keras")
    with pytest.raises(FeintError, match=r"Lambda layer, double, .* --trust"):
        load_model(tmp_path / "m.keras")
    assert load_model(tmp_path / "m.keras", trust=True).module(torch.ones(2, 2)).sum() == 8


def test_a_layer_of_the_users_own_is_named(keras, tmp_path):
    class Special(keras.layers.Layer):
        def call(self, x):
            return x

    keras.Sequential([keras.Input((2,)), Special()]).save(tmp_path / "m.keras")
    with pytest.raises(FeintError, match=r"'Special'.*factory"):
        load_model(tmp_path / "m.keras")


def test_a_table_and_a_single_sigmoid_are_decided_exactly(keras):
    frame = pytest.importorskip("pandas").DataFrame({"a": [0.5, 3, 2.125, 0], "b": [1, 1, 2, 4]})
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, activation="sigmoid")])
    model.set_weights([np.array([[1.0], [-1.0]]), np.zeros(1)])
    result = feint.audit(model, frame.assign(y=[0, 1, 1, 0]), label="y", eps=0.2)
    assert result.proved.tolist() == [True, True, False, True]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("model.h5", "model.keras"),
        ("model.tflite", "tf2onnx.convert --tflite"),
        ("frozen.pb", "tf2onnx.convert --graphdef"),
        ("export/saved_model.pb", "tf2onnx.convert --saved-model"),
        ("model.keras", "not a Keras 3 file"),
    ],
)
def test_other_files_of_tensorflow_are_refused_with_their_conversion(tmp_path, name, advice):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(b"\x89HDF")
    for path in {tmp_path / name, tmp_path / name.partition("/")[0]}:
        with pytest.raises(FeintError, match=advice):
            load_model(path)
