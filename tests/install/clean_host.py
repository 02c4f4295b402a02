"""The installed wheel on a host that has nothing but Python. `tests/install/run wheel` makes that
host, and runs each class after installing what it needs."""

import ctypes
import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest

import warpfold as wf

PACKAGE = Path(wf.__file__).parent
README = re.findall(r"```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.DOTALL)
X = np.linspace(-3, 3, 120, dtype=np.float32).reshape(3, 40)


def program(arguments, status=0):
    command = [Path(sys.executable).with_name("warpfold"), *arguments.split()]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == status, result.stdout
    return result.stdout


def run_script(code):
    Path("script.py").write_text(code, "utf-8")  # Triton reads a kernel's source from its file.
    subprocess.run([sys.executable, "script.py"], check=True)


def check_math(target):
    """Both functions come from the vendor's math library."""
    x = wf.placeholder("x", [100])
    y = wf.compute("y", [100], lambda i: wf.tanh(x[i]) + wf.erf(x[i]))
    report = wf.check(wf.auto_schedule([x, y], target), target, emulate=True)
    assert report.ok and report.kernels == 1, report


def run_model(target):
    graph = """<ir_version: 8, opset_import: ["" : 17]>
        scores (float[3, 40] x) => (float[3, 3] y) {
          t = Transpose(x)
          p = MatMul(x, t)
          y = Softsign(p)
        }"""
    onnx.save(onnx.parser.parse_model(graph), "model.onnx")
    expected = X @ X.T / (1 + abs(X @ X.T))
    (y,) = wf.Model("model.onnx", target, emulate=target != "cpu").run({"x": X})
    np.testing.assert_allclose(y, expected, rtol=1e-4)
    return expected


class TestAlone:
    def test_the_host_is_bare(self):
        assert not [*Path("/").glob("bin/*"), *Path("/").glob("usr/bin/*")]
        assert not [*Path("/").glob("usr/lib/llvm*"), *Path("/").glob("usr/local/cuda*")]
        for library in ("libgdk_pixbuf-2.0.so.0", "libfmt.so.9", "libnvrtc.so.13"):
            with pytest.raises(OSError, match="cannot open"):
                ctypes.CDLL(library)

    @pytest.mark.parametrize("code", [code for code in README if "torch" not in code])
    def test_readme(self, code):
        run_script(code)

    @pytest.mark.parametrize("target", ["cpu", "rocm:gfx942", "spirv:intel"])
    def test_kernels_and_models(self, target):
        check_math(target)
        run_model(target)

    def test_the_program_runs_a_model(self):
        expected = run_model("cpu")
        np.save("x.npy", X)
        program("run model.onnx -i x.npy -o y.npy")
        np.testing.assert_allclose(np.load("y.npy"), expected, rtol=1e-4)

    def test_two_threads(self):
        wf.set_threads(2)
        y = wf.ops.softmax(np.zeros((2048, 1024), np.float32))
        assert np.allclose(y, 1 / 1024)

    def test_what_is_missing_is_named(self):
        with pytest.raises(wf.Error, match=r"warpfold\[cuda\]"):
            run_model("cuda:sm_90")
        graph = """<ir_version: 8, opset_import: ["" : 17]>
            pixels (float[1, 3, 2, 2] x) => (float[1, 12] y) { y = Flatten(x) }"""
        onnx.save(onnx.parser.parse_model(graph), "pixels.onnx")
        Path("photo.ppm").write_bytes(b"P6 1 1 255\n000")
        said = program("imagenet --onnx pixels.onnx --image photo.ppm", status=1)
        assert "Install libgdk-pixbuf" in said

    def test_what_is_bundled_has_its_notice(self):
        files = importlib.metadata.files("warpfold")
        notices = {file.name: file.read_text() for file in files if "licenses" in file.parts}
        assert "LLVM Exceptions" in notices["llvm-22-dev.txt"]
        assert "Advanced Micro Devices" in notices["rocm-device-libs.txt"]
        assert "END OF TERMS" in notices["Apache-2.0"]
        assert {"nanobind.txt", "libprotobuf-lite32.txt"} <= notices.keys()

    def test_types_and_abi(self):
        assert (PACKAGE / "_core.pyi").exists() and (PACKAGE / "py.typed").exists()
        assert (PACKAGE / "_core.abi3.so").exists() == (sys.version_info >= (3, 12))


class TestWithCuda:
    @pytest.mark.parametrize("target", ["cuda:sm_90", "nvptx:sm_80"])
    def test_kernels_and_models(self, target):
        check_math(target)
        run_model(target)
        softmax = wf.operator("softmax", [[3, 40]], wf.f16, target)
        assert b"\x7fELF" in wf.emit(softmax, target, wf.Format.binary)

    @pytest.mark.parametrize("target", ["cuda:sm_90", "nvptx:sm_80"])
    def test_the_program_finds_the_wheels(self, target):
        report = program(f"check softmax --shape 3,40 --target {target} --json")
        assert re.search(r'"registers":[1-9]', report), report


class TestWithTorch:
    @pytest.mark.parametrize("code", [code for code in README if "torch" in code])
    def test_readme(self, code):
        run_script(code)

    def test_torch_finds_the_back_end(self):
        run_script("""
import torch
model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.GELU())
x = torch.randn(3, 8)
torch.testing.assert_close(torch.compile(model, backend="warpfold", fullgraph=True)(x), model(x))
""")
