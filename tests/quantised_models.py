"""Quantises models as their users do, with ONNX Runtime's and PyTorch's own tools."""

import copy
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.ao import quantization as ao

ONNX_FORMS = ["QDQ", "QOperator", "dynamic"]
TORCH_FORMS = ["eager", "fx", "dynamic module", "traced"]


def export(model, x, path):
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
        torch.onnx.export(model, (x[:2],), path, dynamo=False, opset_version=17, **names)
    return Path(path)


def quantised_file(source, form, x, batch=100, **options):
    """The float ONNX file `source` in this form, calibrated on `x`."""
    from onnxruntime import quantization as q

    path = Path(source).with_suffix(f".{form}.onnx")
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            q.quantize_dynamic(source, path, weight_type=q.QuantType.QUInt8, **options)
        else:
            batches = ({"x": part.numpy()} for part in x.split(batch))
            reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
            options |= {"quant_format": q.QuantFormat[form], "activation_type": q.QuantType.QUInt8}
            # Without VNNI, ONNX Runtime's sums of 8-bit products overflow.
            q.quantize_static(source, path, reader, **{"reduce_range": True} | options)
    finally:
        logging.disable(logging.NOTSET)
    return path


def quantised_module(model, form, x):
    from torch.ao.quantization import quantize_fx

    model = copy.deepcopy(model)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        if form == "dynamic module":
            return ao.quantize_dynamic(model)
        if form == "eager":
            model = nn.Sequential(ao.QuantStub(), model, ao.DeQuantStub()).eval()
            model.qconfig = ao.get_default_qconfig()
            (observed := ao.prepare(model))(x)
            return ao.convert(observed)
        (observed := quantize_fx.prepare_fx(model, ao.get_default_qconfig_mapping(), (x,)))(x)
        model = quantize_fx.convert_fx(observed)
        return torch.jit.trace(model, x[:2]) if form == "traced" else model


def own_runtime(model):
    """A function that runs a file or a module on one input at a time, without Feint."""
    if isinstance(model, nn.Module):
        return lambda x: torch.cat([model(one) for one in x.split(1)]).detach()
    from onnxruntime import InferenceSession, SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads = 1
    session = InferenceSession(str(model), options)
    return lambda x: torch.tensor(
        np.concatenate([session.run(None, {"x": one.numpy()})[0] for one in x.split(1)])
    )
