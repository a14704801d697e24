import json

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import feint
from feint.data.readers.images import to_array
from feint.models.load import load_model


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net_sizes.py").write_text("WIDTH = 4\n")
    (tmp_path / "net.py").write_text(
        "from torch import nn\nfrom net_sizes import WIDTH\n"
        "def build(): return nn.Linear(WIDTH, 3)\n"
        "def leaves(): raise SystemExit(0)\n"
        "def number(): return 3\n"
        "def needy(size): pass\n"
    )
    return tmp_path / "net.py"


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("w.safetensors", save_file),
        ("w.pt", torch.save),
        ("w.ckpt", lambda state, to: torch.save({"state_dict": state, "epoch": 3}, to)),
        ("w.pth", lambda state, to: torch.save({f"module.{k}": v for k, v in state.items()}, to)),
    ],
)
def test_a_factory_with_weights(net, name, save):
    trained = nn.Linear(4, 3)
    save(trained.state_dict(), net.with_name(name))
    assert torch.equal(
        load_model(f"{net}:build", net.with_name(name)).module.weight, trained.weight
    )


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{}", "file.py:factory"),
        ("{}:nothing", "defines no nothing"),
        ("{}:number", "return an nn.Module"),
        ("{}:leaves", "SystemExit"),
        ("{}:needy", "no arguments"),
        ("absent.py:build", "does not exist"),
        ("absent.package:build", "could not be imported"),
    ],
)
def test_bad_specs(net, spec, message):
    with pytest.raises(feint.FeintError, match=message):
        load_model(spec.format(net))


def test_a_script_that_exits_is_not_a_pass(tmp_path):
    (tmp_path / "script.py").write_text("raise SystemExit(0)")
    with pytest.raises(feint.FeintError, match="SystemExit"):
        load_model(f"{tmp_path / 'script.py'}:build")


def test_weights_that_do_not_fit(net):
    torch.save({"weight": torch.zeros(3, 4)}, net.with_name("w.pt"))
    with pytest.raises(feint.FeintError, match=r"do not fit.*bias"):
        load_model(f"{net}:build", net.with_name("w.pt"))


def test_weights_never_run_code(net):
    marker = net.with_name("ran")

    class Payload:
        def __reduce__(self):
            return open, (str(marker), "w")

    torch.save(Payload(), net.with_name("w.pt"))
    with pytest.raises(feint.FeintError, match="plain tensors"):
        load_model(f"{net}:build", net.with_name("w.pt"))
    assert not marker.exists()


def test_timm_with_its_own_preprocessing(tmp_path):
    timm = pytest.importorskip("timm")
    network = timm.create_model("resnet10t.c3_in1k", num_classes=7).eval()
    torch.save(network.state_dict(), tmp_path / "w.pt")
    loaded = load_model("timm:resnet10t.c3_in1k", tmp_path / "w.pt")
    image = Image.fromarray(torch.randint(256, (250, 333, 3), dtype=torch.uint8).numpy())
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(image)
    ours = torch.tensor(to_array(image, loaded.input_spec)) / 255
    torch.testing.assert_close(loaded.module.eval()(ours[None]), network(theirs[None]))

    small = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8), [0, 1]
    options = {"weights": tmp_path / "w.pt", "eps": 0, "effort": "quick", "device": "cpu"}
    with pytest.raises(feint.FeintError, match="takes pictures of"):
        feint.audit("timm:resnet10t.c3_in1k", (small[0] / 255, small[1]), **options)


def test_an_undefended_imagenet_model_falls_entirely(reference):
    pytest.importorskip("timm")
    if not (reference / "imagenet").is_dir():
        pytest.skip("needs the reference photos")
    result = feint.audit("timm:resnet18.a1_in1k", reference / "imagenet", eps="4/255", limit=16)
    index = json.loads((reference / "imagenet_wnid_to_index.json").read_text())
    assert result.labels.tolist() == [index[file.split("/")[0]] for file in result.files]
    assert result.clean.sum() >= 10 and not result.robust.any()
    assert result.cost.passes <= 40 * 16
