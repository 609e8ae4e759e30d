"""`migx.torch.replace_modules` on small models with random weights."""

import copy
import functools
import pickle
import runpy
import sys

import pytest

import migx
from tests.helpers.environment import ROOT, import_optional
from tests.helpers.torch_calls import make_tensor

torch = import_optional("torch")
torchvision = import_optional("torchvision")
transformers = import_optional("transformers")
import_optional("migx.torch")

DETR_OPTIONS = {
    "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16,
    "encoder_attention_heads": 2, "decoder_attention_heads": 2, "num_queries": 6,
}  # fmt: skip
REAL_TIME_OPTIONS = DETR_OPTIONS | {
    "encoder_hidden_dim": 32, "encoder_in_channels": [8] * 3, "decoder_in_channels": [32] * 3, "num_denoising": 0,
}  # fmt: skip
TEXT_OPTIONS = {
    "model_type": "bert", "vocab_size": 1100, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2,
    "intermediate_size": 8,
}  # fmt: skip
MASK_OPTIONS = {
    "feature_size": 32, "mask_feature_size": 32, "hidden_dim": 32, "encoder_feedforward_dim": 16, "encoder_layers": 1,
    "decoder_layers": 2, "dim_feedforward": 16, "num_attention_heads": 2, "num_queries": 6,
}  # fmt: skip
# The prefix of the classes' names: the options of the configuration, and the number of attention modules.
MODELS = {
    "DeformableDetr": (DETR_OPTIONS, 2),
    "GroundingDino": (DETR_OPTIONS | {"text_config": TEXT_OPTIONS}, 2),
    "RTDetr": (REAL_TIME_OPTIONS, 1),
    "RTDetrV2": (REAL_TIME_OPTIONS, 1),
    "DFine": (REAL_TIME_OPTIONS | {"decoder_n_points": [3, 6, 2]}, 1),
    "Mask2Former": (MASK_OPTIONS, 1),
}
# One for each way to call attention: a submodule, two global functions, and an attribute.
CALL_STYLES = ["DeformableDetr", "Mask2Former", "RTDetrV2", "DFine"]


@functools.cache
def create_original(name, **options):
    torch.manual_seed(0)
    stages = [1, 2, 3, 4] if name == "Mask2Former" else [2, 3, 4]
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=stages)
    config = getattr(transformers, f"{name}Config")(backbone_config=backbone, **MODELS[name][0], **options)
    model = getattr(transformers, f"{name}Model")(config).eval()
    for key, parameter in model.named_parameters():
        if parameter.ndim > 1 and "backbone" not in key:  # the initial weights of the sampling offsets are 0
            torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
    return model


def create_models(name):
    original = create_original(name)
    replaced = copy.deepcopy(original)
    return original, replaced, migx.torch.replace_modules(replaced)


def run_model(model):
    x = make_tensor((2, 3, 64, 96), model.dtype)
    if isinstance(model, transformers.Mask2FormerModel):
        return model(x).pixel_decoder_last_hidden_state
    text = [torch.tensor([[101, 7, 1012, 102]] * 2)] if isinstance(model, transformers.GroundingDinoModel) else []
    return model(x, *text).last_hidden_state


def compute_gradients(model):
    y = run_model(model)
    parameters = {key: value for key, value in model.named_parameters() if value.requires_grad}
    return y, torch.autograd.grad(y, parameters, make_tensor(y.shape, y.dtype, 1), materialize_grads=True)


def count_calls(function):
    """Return the result of `function`, and its numbers of calls to migx's attention and to PyTorch's sampler."""
    with torch.autograd.profiler.profile() as profile:
        result = function()
    names = [event.name() for event in profile.kineto_results.events()]
    return result, names.count("migx::deformable_attention"), names.count("aten::grid_sampler_2d")


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match_the_original(name):
    original, replaced, names = create_models(name)
    assert len(names) == MODELS[name][1]
    assert list(replaced.state_dict()) == list(original.state_dict())
    assert migx.torch.replace_modules(replaced) == []
    original, replaced = copy.deepcopy(original).double(), replaced.double()
    actual, migx_count, pytorch_count = count_calls(lambda: compute_gradients(replaced))
    assert (migx_count, pytorch_count) == (len(names), 0)
    expected, migx_count, _ = count_calls(lambda: compute_gradients(original))
    assert migx_count == 0
    assert all(gradient.any() for key, gradient in expected[1].items() if "sampling_offsets" in key)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", CALL_STYLES)
def test_copies_run_migx(name):
    original, replaced, names = create_models(name)
    for model in (copy.deepcopy(replaced), pickle.loads(pickle.dumps(replaced))):
        actual, migx_count, pytorch_count = count_calls(functools.partial(run_model, model))
        assert (migx_count, pytorch_count) == (len(names), 0)
        torch.testing.assert_close(actual, run_model(original), rtol=1e-4, atol=1e-4)
        assert migx.torch.replace_modules(model) == []


def capture_call(name):
    """Return an original attention module, its replacement, and the arguments that the model passes to them."""
    original, replaced, names = create_models(name)
    module, calls = original.get_submodule(names[0]), []
    with module.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True), torch.no_grad():
        run_model(original)
    return module, replaced.get_submodule(names[0]), *calls[0]


@pytest.mark.parametrize("name", CALL_STYLES)
def test_other_devices_run_the_original(name, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")  # it reads the values of tensors
    original, replaced, *call = capture_call(name)
    args, kwargs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to("meta"), call)
    actual, migx_count, pytorch_count = count_calls(lambda: replaced.to("meta")(*args, **kwargs))
    assert migx_count == 0 < pytorch_count
    assert actual[0].shape == original(*call[0], **call[1])[0].shape


def test_compiler_distinguishes_a_replacement_from_its_original():
    *modules, args, kwargs = capture_call("Mask2Former")
    for expected_count, module in enumerate(modules):
        call = functools.partial(torch.compile(module, fullgraph=True, backend="eager"), *args, **kwargs)
        call()
        assert count_calls(call)[1] == expected_count


def test_autocast_gives_the_dtype_of_the_original():
    original, replaced, (value, *args), _ = capture_call("DeformableDetr")
    value = value.bfloat16().requires_grad_()
    with torch.autocast("cpu"):
        actual, migx_count, _ = count_calls(lambda: replaced(value, *args))
        expected = original(value, *args)
    assert migx_count == 1
    torch.testing.assert_close(actual, expected, rtol=2**-8, atol=1e-5)  # one rounding to bfloat16
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), value) for y in (actual, expected)))


def test_unsupported_calls_run_the_original():
    original, replaced, (*args, weights, step), _ = capture_call("DeformableDetr")
    for other_weights in (weights.double(), weights.flatten(3)):
        assert torch.equal(replaced(*args, other_weights, step), original(*args, other_weights, step))
    original, replaced, args, kwargs = capture_call("RTDetrV2")
    original = copy.deepcopy(original)
    original.method = replaced.method = "discrete"
    assert torch.equal(replaced(*args, **kwargs)[0], original(*args, **kwargs)[0])


@pytest.mark.parametrize("name", ["RTDetrV2", "DFine"])
def test_discrete_sampling_is_not_replaced(name):
    model = create_original(name, decoder_method="discrete")
    with pytest.warns(UserWarning, match=r"'decoder.layers.0.encoder_attn' .* differs from migx's"):
        assert migx.torch.replace_modules(model) == []


def test_unknown_implementations_are_not_replaced():
    class MultiScaleDeformableAttention(torch.nn.Module):
        def forward(self, query):
            return query

    with pytest.warns(UserWarning, match="raised TypeError"):
        assert migx.torch.replace_modules(MultiScaleDeformableAttention()) == []
    pooler = torchvision.ops.MultiScaleRoIAlign(["0"], 7, 2)
    pooler.forward = lambda *args: None
    with pytest.warns(UserWarning, match="overrides forward"):
        assert migx.torch.replace_modules(pooler) == []
    with pytest.raises(migx.DTypeError, match="model: expected a torch"):
        migx.torch.replace_modules([pooler])


def test_replacement_ignores_and_preserves_global_state():
    pooler = torchvision.ops.MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2)
    model = torch.nn.ModuleList([copy.deepcopy(create_original("DeformableDetr")), pooler])
    rng_state = torch.get_rng_state()
    with torch.device("meta"), torch.autocast("cpu"):
        assert len(migx.torch.replace_modules(model)) == 3
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert pooler.scales is None


def test_pooler_is_replaced_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for name in ("attention_modules", "replacement"):
        runpy.run_path(ROOT / "migx" / "torch" / f"{name}.py")
    model = torch.nn.ModuleDict({"pool": torchvision.ops.MultiScaleRoIAlign(["0", "1"], 3, 2, canonical_scale=20)})
    levels = {"0": make_tensor((1, 2, 16, 16)), "1": make_tensor((1, 2, 8, 8))}
    args = levels, [torch.tensor([[1.0, 2, 30, 40]])], [(64, 64)]
    expected = model.pool(*args)
    assert migx.torch.replace_modules(model) == ["pool"]
    assert migx.torch.replace_modules(model) == []
    pooler = pickle.loads(pickle.dumps(model)).pool
    assert type(pooler) is migx.torch.MultiScaleRoIAlign
    torch.testing.assert_close(pooler(*args), expected)
