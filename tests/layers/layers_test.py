"""Each layer includes only those before it, and only codegen/ sees LLVM."""

import posixpath
import re
import unittest
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[2]
# In order. The folders of one line may not use each other.
LAYERS = [
    ["include"],
    ["src/runtime"],
    ["src/ir"],
    ["src/arith"],
    ["src/tensor"],
    ["src/scheduling"],
    ["src/passes"],
    ["codegen"],
    ["src/driver"],
    ["schedules/tiling"],
    ["schedules/automatic"],
    ["schedules/operators"],
    ["schedules/named", "schedules/tuning"],
    ["src/graph"],
    ["src/onnx"],
    ["src/c", "src/python", "tools"],
]
FILES = {
    path.relative_to(ROOT).as_posix()
    for folder in ("include", "src", "codegen", "schedules", "tools", "tests")
    for suffix in ("h", "cpp")
    for path in (ROOT / folder).rglob(f"*.{suffix}")
}
RANKS = {folder: rank for rank, folders in enumerate(LAYERS) for folder in folders}
LLVM = ("llvm/", "llvm-c/", "lld/", "clang/", "codegen/llvm/")
# The public headers that declare what the runtime implements.
RUNTIME_HEADERS = {"c_types", "dlpack", "dtype", "error", "model", "runtime"}


def layer_of(path: str) -> str | None:
    return next((folder for folder in RANKS if path.startswith(f"{folder}/")), None)


def resolve(source: str, header: str) -> str | None:
    """The project's file that an #include names, from the root."""
    folders = ("", "src", "include", posixpath.dirname(source))
    paths = (posixpath.normpath(posixpath.join(folder, header)) for folder in folders)
    return next((path for path in paths if path in FILES), None)


def faults(source: str, text: str) -> Iterator[str]:
    layer = layer_of(source)
    if layer is None:
        yield f"{source} is in no layer"
        return
    for header in re.findall(r'^\s*#\s*include\s*["<]([^">]+)', text, re.MULTILINE):
        path = resolve(source, header)
        used = layer_of(path) if path else layer
        if layer != "codegen" and header.startswith(LLVM):
            yield f"{source} includes {header}, but only codegen/ may see LLVM"
        elif used != layer and RANKS.get(used or "", len(LAYERS)) >= RANKS[layer]:
            yield f"{source} includes {header}, which is not in an earlier layer"
        elif (layer, used) == ("src/runtime", "include") and (
            Path(header).stem not in RUNTIME_HEADERS
        ):
            yield f"{source} includes {header}, but the runtime may not see the IR"


class LayersTest(unittest.TestCase):
    def test_the_sources_keep_the_order(self) -> None:
        sources = sorted(name for name in FILES if not name.startswith("tests/"))
        self.assertEqual(set(map(layer_of, sources)) - {None}, set(RANKS))
        found = [
            fault for name in sources for fault in faults(name, (ROOT / name).read_text("utf-8"))
        ]
        if found:
            self.fail("\n" + "\n".join(found))

    def test_each_kind_of_fault_is_found(self) -> None:
        for source, header, complaint in [
            ("src/ir/new.cpp", '"arith/simplify.h"', "not in an earlier layer"),
            ("src/ir/new.cpp", '"../arith/simplify.h"', "not in an earlier layer"),
            ("src/runtime/new.cpp", '"ir/expr.h"', "not in an earlier layer"),
            ("schedules/named/new.cpp", '"schedules/tuning/trial.h"', "not in an earlier layer"),
            ("src/graph/new.cpp", '"tests/support/on_targets.h"', "not in an earlier layer"),
            ("src/runtime/new.cpp", "<warpfold/expr.h>", "may not see the IR"),
            ("src/driver/new.cpp", "<llvm/IR/Module.h>", "may see LLVM"),
            ("src/driver/new.cpp", '"codegen/llvm/module.h"', "may see LLVM"),
            ("schedules/new.cpp", "<vector>", "in no layer"),
        ]:
            with self.subTest(source=source, header=header):
                self.assertIn(complaint, "".join(faults(source, f"#include {header}\n")))


if __name__ == "__main__":
    unittest.main()
