"""Pretrained models that speak and listen. With WARPFOLD_FULL_TESTS set, it downloads them."""

import io
import os
import shutil
import subprocess
import warnings
import wave

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import warpfold as wf

pytestmark = pytest.mark.skipif(not os.environ.get("WARPFOLD_FULL_TESTS"), reason="it downloads")
SENTENCE = "I would like a cup of coffee."


def test_piper_speaks_as_in_onnx_runtime_at_any_length(tmp_path, monkeypatch):
    from huggingface_hub import hf_hub_download

    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path = hf_hub_download("rhasspy/piper-voices", voice)
    model, session = wf.Model(path), onnxruntime.InferenceSession(path)
    for count, pace in [(60, 1), (25, 1), (90, 1.3)]:
        inputs = {
            "input": np.random.default_rng(count).integers(3, 100, (1, count)),
            "input_lengths": np.array([count]),
            "scales": np.float32([0, pace, 0]),
        }
        np.testing.assert_allclose(model.run(inputs)[0], session.run(None, inputs)[0], atol=2e-4)
        # A later compile would fill this.
        monkeypatch.setenv("WARPFOLD_CACHE_DIR", str(tmp_path / "cache"))
    assert not (tmp_path / "cache").exists()


def spoken(sentence, path):
    """At 16 kHz."""
    subprocess.run(["espeak-ng", "-v", "en-us", "-s", "140", "-w", path, sentence], check=True)
    with wave.open(str(path)) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
        positions = np.arange(0, len(samples), file.getframerate() / 16000)
    return np.interp(positions, np.arange(len(samples)), samples)


def graph_of(module, examples, outputs, axes):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            tuple(examples.values()),
            file,
            input_names=list(examples),
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


def transcriber(whisper, features, prompt, end):
    """One file: the encoder, and a Loop that appends the likeliest token until that is `end`."""

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder, self.head = whisper.model.decoder, whisper.proj_out

        def forward(self, i, going, tokens, audio):
            places = torch.arange(tokens.shape[1])
            mask = torch.where(places <= places[:, None], 0.0, -torch.inf)[None, None]
            hidden = self.decoder(tokens, mask, encoder_hidden_states=audio, use_cache=False)[0]
            token = self.head(hidden[:, -1]).argmax(-1, keepdim=True)
            return going & (token[0, 0] != end) & (i >= 0), torch.cat([tokens, token], 1)

    model = graph_of(whisper.model.encoder, {"features": features}, ["audio"], {})
    examples = {"i": torch.tensor(0), "going": torch.tensor(True), "tokens": prompt}
    examples["audio"] = torch.zeros(1, 1500, whisper.config.d_model)
    body = graph_of(Step().eval(), examples, ["more", "longer"], {"tokens": {1: "length"}}).graph
    body = onnx.compose.add_prefix_graph(body, "step/", rename_inputs=False)
    del body.input[3]
    graph = model.graph
    for name, value in {
        "most": np.array(50),
        "go": np.array(True),
        "prompt": prompt.numpy(),
    }.items():
        graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    graph.node.append(onnx.helper.make_node("Loop", ["most", "go", "prompt"], ["text"], body=body))
    del graph.output[:]
    graph.output.append(onnx.helper.make_tensor_value_info("text", onnx.TensorProto.INT64, None))
    return model.SerializeToString()


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")
def test_whisper_transcribes_a_sentence_in_one_run(tmp_path, monkeypatch):
    import transformers

    name = "openai/whisper-tiny"
    processor = transformers.WhisperProcessor.from_pretrained(name)
    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(name).eval()
    marks = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    prompt = torch.tensor([processor.tokenizer.convert_tokens_to_ids(marks)])

    def features_of(sentence):
        samples = spoken(sentence, tmp_path / "speech.wav")
        return processor(samples, sampling_rate=16000, return_tensors="pt").input_features

    contents = transcriber(whisper, features_of(SENTENCE), prompt, processor.tokenizer.eos_token_id)
    model = wf.Model.from_files({"whisper.onnx": contents})
    session = onnxruntime.InferenceSession(contents)
    for sentence in [SENTENCE, "Please open the door."]:
        inputs = {"features": features_of(sentence).numpy()}
        (tokens,) = model.run(inputs)
        np.testing.assert_array_equal(tokens, session.run(None, inputs)[0])
        assert processor.decode(tokens[0], skip_special_tokens=True).strip() == sentence
        monkeypatch.setenv("WARPFOLD_CACHE_DIR", str(tmp_path / "cache"))
    assert not (tmp_path / "cache").exists()
