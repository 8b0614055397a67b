"""Small random-weight models of well-known architectures, for tests and benchmarks."""

import torch
import transformers as hf
from torch import nn


def _tokens(length, batch=2, vocabulary=100):
    return torch.randint(1, vocabulary, (batch, length))


def llama(layers=2, attention="eager", length=24, **config):
    settings = {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 512,
        **config,
    }
    config = hf.LlamaConfig(num_hidden_layers=layers, attn_implementation=attention, **settings)
    return hf.LlamaForCausalLM(config).eval(), {"input_ids": _tokens(length)}


def llama_long(attention="eager"):
    model, _ = llama(2, attention, hidden_size=256, intermediate_size=688, num_attention_heads=8, num_key_value_heads=4)
    return model, {"input_ids": _tokens(1024, batch=1), "use_cache": False}


def gemma2(attention="eager", length=24):
    config = hf.Gemma2Config(
        num_hidden_layers=2,
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        vocab_size=512,
        attn_implementation=attention,
    )
    return hf.Gemma2ForCausalLM(config).eval(), {"input_ids": _tokens(length), "use_cache": False}


def gpt2(attention="eager", length=24):
    config = hf.GPT2Config(
        n_layer=2, n_embd=128, n_head=4, vocab_size=512, bos_token_id=0, eos_token_id=0, attn_implementation=attention
    )
    return hf.GPT2LMHeadModel(config).eval(), {"input_ids": _tokens(length)}


def xglm(length=24):
    config = hf.XGLMConfig(num_layers=2, d_model=128, ffn_dim=256, attention_heads=4, vocab_size=512)
    return hf.XGLMForCausalLM(config).eval(), {"input_ids": _tokens(length), "use_cache": False}


def gpt_oss(length=24):
    """Its attention has sinks, and a sliding window in the first layer."""
    config = hf.GptOssConfig(
        num_hidden_layers=2,
        hidden_size=128,
        intermediate_size=32,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        num_local_experts=2,
        num_experts_per_tok=2,
        sliding_window=8,
        vocab_size=512,
        attn_implementation="eager",
        experts_implementation="batched_mm",
    )
    return hf.GptOssForCausalLM(config).eval(), {"input_ids": _tokens(length), "use_cache": False}


_ENCODER = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}


def bert(attention="eager", length=24):
    config = hf.BertConfig(vocab_size=512, attn_implementation=attention, **_ENCODER)
    padding = torch.ones(2, length, dtype=torch.long)
    padding[1, length // 2 :] = 0
    return hf.BertModel(config).eval(), {"input_ids": _tokens(length), "attention_mask": padding}


def vit(attention="eager", side=32):
    config = hf.ViTConfig(image_size=side, patch_size=8, attn_implementation=attention, **_ENCODER)
    return hf.ViTModel(config).eval(), {"pixel_values": torch.randn(2, 3, side, side)}


def t5(attention="eager", length=24):
    config = hf.T5Config(
        num_layers=2, d_model=128, d_ff=256, d_kv=32, num_heads=4, vocab_size=512, attn_implementation=attention
    )
    inputs = {"input_ids": _tokens(length), "decoder_input_ids": _tokens(length // 2), "use_cache": False}
    return hf.T5Model(config).eval(), inputs


def resnet(side=32):
    config = hf.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic")
    model = hf.ResNetModel(config).eval()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):  # fresh statistics are the identity, which hides a wrong fold
            norm.running_mean.normal_(0, 0.1)
            norm.running_var.uniform_(0.5, 1.5)
    return model, {"pixel_values": torch.randn(2, 3, side, side)}


def dit(length=24):
    from fxlab.examples import DiTBlock

    return DiTBlock(128, 4).eval(), {"x": torch.randn(2, length, 128), "condition": torch.randn(2, 128)}


ARCHITECTURES = {
    "Llama": llama,
    "Gemma 2": gemma2,
    "GPT-2": gpt2,
    "BERT, padded": bert,
    "ViT": vit,
    "T5": t5,
    "ResNet": resnet,
    "DiT block": dit,
}


def cast(model, inputs, dtype, device="cpu"):
    def move(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(device, dtype if value.is_floating_point() else value.dtype)

    return model.to(device, dtype), {name: move(value) for name, value in inputs.items()}


def left_padded(model, inputs):
    """With a third of the last sequence masked out in front. In a decoder, those queries then see no key at all."""
    if "input_ids" not in inputs:
        return model, inputs
    mask = torch.ones_like(inputs["input_ids"])
    mask[-1, : mask.shape[1] // 3] = 0
    return model, inputs | {"attention_mask": mask}
