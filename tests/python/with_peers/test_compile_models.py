"""Whole networks under torch.compile. They are narrow, unless WARPFOLD_FULL_TESTS is set."""

import copy
import os

import pytest
import torch
import torchvision
import transformers

import warpfold.torch as wt

FULL = bool(os.environ.get("WARPFOLD_FULL_TESTS"))
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


def sized(**more):
    return {} if FULL else SMALL | more


def tokens(batch=2, length=24):
    return torch.randint(100, (batch, length))


def resnet():
    model = torchvision.models.resnet50()
    if not FULL:
        for name in ("layer1", "layer2", "layer3", "layer4"):
            setattr(model, name, getattr(model, name)[: 2 if name == "layer1" else 1])
    for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
        norm.running_mean.normal_(0, 0.1)
        norm.running_var.uniform_(0.5, 2)
    side = 224 if FULL else 64
    return model, {"x": torch.randn(1, 3, side, side)}


def vit():
    config = transformers.ViTConfig(**sized(intermediate_size=128, image_size=64))
    image = torch.randn(1, 3, config.image_size, config.image_size)
    return transformers.ViTForImageClassification(config), {"pixel_values": image}


def bert():
    config = transformers.BertConfig(**sized(intermediate_size=128, vocab_size=100))
    mask = torch.arange(24) < torch.tensor([[24], [17]])
    return transformers.BertModel(config), {"input_ids": tokens(), "attention_mask": mask.long()}


def gpt2():
    config = transformers.GPT2Config(**sized(vocab_size=100), use_cache=False)
    return transformers.GPT2LMHeadModel(config), {"input_ids": tokens()}


def llama():
    config = transformers.LlamaConfig(
        **SMALL, num_key_value_heads=2, intermediate_size=96, vocab_size=100, use_cache=False
    )
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens()}


def assert_near(ours, theirs, share=1e-4):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=share * theirs.abs().max().item() + 1e-7)


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    wt._report.graphs.clear()


@pytest.mark.parametrize("make", [resnet, vit, bert, gpt2, llama])
@torch.no_grad()
def test_inference(make):
    model, inputs = make()
    model.eval()
    compiled = torch.compile(model, backend="warpfold", fullgraph=True)
    ours, theirs = compiled(**inputs), model(**inputs)
    assert_near(*((ours, theirs) if torch.is_tensor(ours) else (ours[0], theirs[0])))
    [graph] = wt.report()
    assert (graph.left_to_pytorch, graph.regions) == ([], 1), graph
    assert sum(graph.packed.values()) >= len(list(model.parameters())) - 3
    if make is not resnet:
        with wt.profile() as layers:
            compiled(**inputs)
        attention = [x for x in layers if "attention" in x.name]
        assert len(attention) == model.config.num_hidden_layers, layers


@torch.no_grad()
def test_one_graph_serves_every_batch_and_length():
    model = llama()[0].eval()
    compiled = torch.compile(model, backend="warpfold", fullgraph=True, dynamic=True)
    for shape in ((2, 24), (3, 7), (5, 70)):
        given = tokens(*shape)
        assert_near(compiled(given).logits, model(given).logits)
    assert (len(wt.report()), wt.report().left_to_pytorch) == (1, [])


@pytest.mark.skipif(not FULL, reason="it is slow; set WARPFOLD_FULL_TESTS")
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_saved_model_is_packed_and_generates_eagers_text(cache, tmp_path):
    saved = llama()[0].eval()
    saved.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model.forward = torch.compile(model.forward, backend="warpfold", dynamic=True)
    mask = (torch.arange(6) >= torch.tensor([[2], [0]])).long()
    settings = {"inputs": tokens(2, 6), "attention_mask": mask, "cache_implementation": cache}
    settings |= {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (each.generate(**settings, use_cache=True).logits for each in (model, saved))
    assert_near(torch.stack(ours), torch.stack(theirs))
    assert wt.report().left_to_pytorch == []
    assert min(sum(graph.packed.values()) for graph in wt.report()) >= len(saved.state_dict()) - 1


def next_token_loss(model, text):
    return torch.nn.functional.cross_entropy(
        model(text).logits[:, :-1].flatten(0, 1), text[:, 1:].flatten()
    )


def losses(model, forward, steps):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    curve = []
    for _ in range(steps):
        text = (torch.randint(100, (4, 1)) + torch.arange(24)) % 100
        loss = forward(model, text)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    return torch.tensor(curve)


def test_a_transformer_trains_with_eagers_loss_curve():
    calm = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(**SMALL, **calm, vocab_size=100, use_cache=False)
    model = transformers.GPT2LMHeadModel(config)
    twin = copy.deepcopy(model)
    ours = losses(model, torch.compile(next_token_loss, backend="warpfold", fullgraph=True), 50)
    torch.testing.assert_close(ours, losses(twin, next_token_loss, 50), rtol=1e-3, atol=0)
    assert ours[-1] < ours[0] / 4
    assert [(x.kind, x.regions) for x in wt.report()] == [("forward", 1), ("backward", 1)]
    assert wt.report().left_to_pytorch == []


def test_a_convolutional_network_has_eagers_gradients_and_statistics():
    block = torchvision.models.resnet.BasicBlock
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 5, 2, 2),
        torch.nn.MaxPool2d(3, 2, 1),
        block(8, 8),
        torch.nn.AdaptiveAvgPool2d(1),
    ).to(memory_format=torch.channels_last)
    twin, x = copy.deepcopy(model), torch.randn(3, 3, 20, 20)
    for each in (torch.compile(model, backend="warpfold", fullgraph=True), twin):
        each(x).square().sum().backward()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert wt.report().left_to_pytorch == []
