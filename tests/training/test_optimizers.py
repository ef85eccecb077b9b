"""Tests of the optimizer's parameter groups."""

from tests.tiny_model import build_train_step


def test_weight_decay_excludes_norms_and_embeddings():
    step = build_train_step()
    names = {parameter: name for name, parameter in step.model.model.named_parameters()}
    weight_decays = {
        names[parameter]: group["weight_decay"]
        for group in step.optimizer.param_groups
        for parameter in group["params"]
    }
    assert weight_decays["decoder.layers.0.linear1.weight"] == 1e-4
    for name in ("decoder.query_embed.weight", "decoder.norm.bias", "mask_head.norms.0.weight"):
        assert weight_decays[name] == 0
