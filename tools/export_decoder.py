"""Exports a language model of the Llama family to ONNX, in f32 and in int4.

    python tools/export_decoder.py FOLDER [--model HuggingFaceTB/SmolLM2-135M-Instruct]

FOLDER gets f32.onnx and int4.onnx with their data files, and the tokenizer. The graphs have the
form that ONNX Runtime's own language-model exports have: GroupQueryAttention with rotary
embeddings, the simplified layer norms, and a past and a present for each layer's keys and values.
ONNX Runtime's quantiser makes the int4 file, with blocks of 32 and accuracy_level=4.

It needs torch, transformers, onnx, onnx-ir and onnxruntime.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTRIB = "com.microsoft"


class Decoder:
    """Writes the graph of a LlamaForCausalLM. `shares_head` stores tied embeddings once."""

    def __init__(self, network: Any, *, shares_head: bool) -> None:
        self.config = config = network.config
        if config.model_type != "llama" or config.attention_bias or config.mlp_bias:
            raise SystemExit("the model must be of the Llama family, with no biases")
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, ["batch_size", length])
            for name, length in [
                ("input_ids", "sequence_length"),
                ("attention_mask", "total_sequence_length"),
            ]
        ]
        logits = ["batch_size", "sequence_length", config.vocab_size]
        self.outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, logits)]

        body = network.model
        self.positions = [*self.lengths(), *self.rotary_tables(body.rotary_emb)]
        table = self.constant("embedding", body.embed_tokens.weight)
        stream = self.node("Gather", "embed", [table, "input_ids"])
        change = ""
        for i, layer in enumerate(body.layers):
            x, stream = self.norm(f"layers.{i}.norm1", layer.input_layernorm, stream, change)
            change = self.attention(i, layer.self_attn, x)
            x, stream = self.norm(
                f"layers.{i}.norm2", layer.post_attention_layernorm, stream, change
            )
            change = self.feed_forward(f"layers.{i}", layer.mlp, x)
        x, _ = self.norm("norm", body.norm, stream, change)
        if shares_head and config.tie_word_embeddings:
            head = self.node("Transpose", "head.weight", [table])
        else:
            head = self.constant("head.weight", network.lm_head.weight.T)
        self.node("MatMul", "head", [x, head], ["logits"])

    def constant(self, name: str, values: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values, order="C"), name))
        return name

    def node(
        self, op: str, name: str, inputs: list[str], outputs: Any = None, **attributes: Any
    ) -> str:
        outputs = outputs or [name]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return str(outputs[0])

    def lengths(self) -> list[str]:
        """The position of each sequence's last token, and the length of the mask."""
        one = self.constant("one", np.int64(1))
        axes = self.constant("axes", np.array([1], np.int64))
        count = self.node("ReduceSum", "count", ["attention_mask", axes], keepdims=0)
        last = self.node("Sub", "last", [count, one])
        total = self.node("Gather", "total", [self.node("Shape", "shape", ["attention_mask"]), one])
        return [self.node("Cast", f"{x}.i32", [x], to=TensorProto.INT32) for x in (last, total)]

    def rotary_tables(self, rotary: Any) -> list[str]:
        places = np.arange(self.config.max_position_embeddings, dtype=np.float32)
        angles = np.outer(places, np.asarray(rotary.inv_freq, np.float32))
        scale = np.float32(rotary.attention_scaling)
        return [self.constant(f.__name__, f(angles) * scale) for f in (np.cos, np.sin)]

    def norm(self, name: str, module: Any, stream: str, change: str) -> tuple[str, str]:
        """Adds the change to the residual stream. Returns the stream's norm, and the stream."""
        weight = self.constant(f"{name}.weight", module.weight)
        epsilon = self.config.rms_norm_eps
        if not change:
            op = "SimplifiedLayerNormalization"
            return self.node(op, name, [stream, weight], axis=-1, epsilon=epsilon), stream
        op, outputs = "SkipSimplifiedLayerNormalization", [name, "", "", f"{name}.sum"]
        self.node(op, name, [stream, change, weight], outputs, domain=CONTRIB, epsilon=epsilon)
        return name, outputs[3]

    def linear(self, name: str, x: str, *modules: Any) -> str:
        weight = np.concatenate([np.asarray(module.weight) for module in modules]).T
        return self.node("MatMul", name, [x, self.constant(f"{name}.weight", weight)])

    def attention(self, i: int, module: Any, x: str) -> str:
        shared_heads = self.config.num_key_value_heads
        pasts = [f"past_key_values.{i}.{part}" for part in ("key", "value")]
        presents = [f"present.{i}.{part}" for part in ("key", "value")]
        for ports, names, length in [
            (self.inputs, pasts, "past_sequence_length"),
            (self.outputs, presents, "total_sequence_length"),
        ]:
            shape = ["batch_size", shared_heads, length, module.head_dim]
            ports += [helper.make_tensor_value_info(n, TensorProto.FLOAT, shape) for n in names]
        qkv = self.linear(f"layers.{i}.qkv", x, module.q_proj, module.k_proj, module.v_proj)
        mixed = self.node(
            "GroupQueryAttention",
            f"layers.{i}.attention",
            [qkv, "", "", *pasts, *self.positions],
            [f"layers.{i}.attention", *presents],
            domain=CONTRIB,
            num_heads=self.config.num_attention_heads,
            kv_num_heads=shared_heads,
            scale=module.scaling,
            do_rotary=1,
        )
        return self.linear(f"layers.{i}.out", mixed, module.o_proj)

    def feed_forward(self, name: str, module: Any, x: str) -> str:
        gate = self.linear(f"{name}.gate", x, module.gate_proj)
        up = self.linear(f"{name}.up", x, module.up_proj)
        sigmoid = self.node("Sigmoid", f"{name}.sigmoid", [gate])
        silu = self.node("Mul", f"{name}.silu", [gate, sigmoid])
        gated = self.node("Mul", f"{name}.gated", [silu, up])
        return self.linear(f"{name}.down", gated, module.down_proj)

    def model(self) -> Any:
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, self.outputs, self.constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB, 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def quantised(model: Any) -> Any:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
    quantiser.process()
    return quantiser.model.model


def save(model: Any, path: Path) -> None:
    data = path.with_suffix(".data")
    data.unlink(missing_ok=True)  # onnx would append to it.
    onnx.save(model, path, save_as_external_data=True, location=data.name)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=MODEL, help="a name on Hugging Face, or a folder")
    options = parser.parse_args()

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    options.folder.mkdir(parents=True, exist_ok=True)
    AutoTokenizer.from_pretrained(options.model).save_pretrained(options.folder)
    network = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    network.requires_grad_(requires_grad=False)
    save(Decoder(network, shares_head=True).model(), options.folder / "f32.onnx")
    # The quantiser takes only products whose weights are stored as they are multiplied.
    save(quantised(Decoder(network, shares_head=False).model()), options.folder / "int4.onnx")


if __name__ == "__main__":
    main()
