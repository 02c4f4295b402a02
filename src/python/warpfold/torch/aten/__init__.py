"""The table that turns ATen's operators into definitions. Importing a family fills in its rows."""

from . import attention, elementwise, indexing, movement, norms, products, reductions, windows
from .table import TABLE, Call, Row

__all__ = [
    "TABLE",
    "Call",
    "Row",
    "attention",
    "elementwise",
    "indexing",
    "movement",
    "norms",
    "products",
    "reductions",
    "windows",
]
