"""Random ONNX graphs, and what their outputs must be. docs/fuzzing.md describes them."""

from . import layer_rules, simple_rules
from .bounds import compare
from .rules import RULES, graph_with_a_nan, random_graph

__all__ = ["RULES", "compare", "graph_with_a_nan", "layer_rules", "random_graph", "simple_rules"]
