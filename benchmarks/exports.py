"""torchvision's models and transformers' Deformable DETR, with random weights, as ONNX files."""

import warnings

import numpy as np
import torch

from benchmarks.models import calibrate, create_model_and_images
from benchmarks.sampling_models import create_deformable_detr


def export_deformable_detr(path: str, side: int) -> dict[str, np.ndarray]:
    torch.manual_seed(0)
    model = create_deformable_detr()[0].eval()
    for name, parameter in model.named_parameters():  # with the initial zeros, the image would not affect the sampling
        if name.endswith(("sampling_offsets.weight", "attention_weights.weight")):
            torch.nn.init.normal_(parameter, std=0.02)
    model.register_forward_hook(lambda module, inputs, outputs: outputs.last_hidden_state)
    images = torch.rand(1, 3, side, side)
    torch.onnx.export(model, (images,), path, input_names=["images"], external_data=False, verbose=False)
    return {"images": images.numpy()}


def export_model(name: str, path: str, side: int = 0) -> dict[str, np.ndarray]:
    """Writes the model, and returns its feeds. `side` makes the image smaller."""
    if name == "deformable_detr":
        return export_deformable_detr(path, side or 384)
    model, images = create_model_and_images(name, training=False, side=side)
    if "rcnn" in name:  # so that there are detections, and not too many masks
        calibrate(model, lambda: model(list(images)))
        model.roi_heads.box_predictor.cls_score.bias.data[1] += 3
        model.roi_heads.detections_per_img = 20
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (images,), path, input_names=["images"], opset_version=17, dynamo=False)
    return {"images": images.numpy()}
