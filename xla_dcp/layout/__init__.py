"""Rules that fuse, split, stack, transpose and resize tensors while they are read.

    xla_dcp.restore(state, uri, layout=[Concat(["q.weight", "k.weight", "v.weight"], "qkv.weight")])

Saved names come first. A name matches the end of a key, at a dot, and what stands before it carries
over. Each rule works on the result of those before, and optimizer state follows its parameter.
"""

from xla_dcp.layout.rules import (
    Concat,
    Rename,
    Resize,
    Rule,
    Split,
    Stack,
    Transpose,
    Unstack,
    reverse,
)

__all__ = [
    "Concat",
    "Rename",
    "Resize",
    "Rule",
    "Split",
    "Stack",
    "Transpose",
    "Unstack",
    "reverse",
]
