"""Reading experts that transformers has saved in the form that it gives them in memory.

On the hub, each expert has tensors of its own. In memory, a layer's experts share two:
`gate_up_proj` is [expert, 2 * inner, hidden] with the gate's rows first, and `down_proj` is
[expert, hidden, inner]. This module presents those as the hub's tensors, without reading them.
"""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from megasel.huggingface.names import ExpertNaming
from megasel.huggingface.weight_files import Block, FileTensor

# In memory, every family gives `ExpertNaming.block` this name.
_BLOCK_IN_MEMORY = "mlp"


def as_on_the_hub(
    name: str, tensor: FileTensor, naming: ExpertNaming, num_experts: int
) -> Iterator[tuple[str, FileTensor]]:
    """Yield the parts of the tensor `name` under the hub's names. Most tensors are a single part.

    A fused tensor that cannot be divided among `num_experts` stays whole, and so has no place.
    """
    name = name.replace(f".{_BLOCK_IN_MEMORY}.", f".{naming.block}.")
    layer, _, fused_name = name.partition(f".{naming.block}.experts.")
    linears = {"gate_up_proj": naming.fc1, "down_proj": (naming.fc2,)}.get(fused_name)
    shape = tensor.shape
    if not linears or len(shape) != 3 or shape[0] != num_experts or shape[1] % len(linears):
        yield name, tensor
        return
    size = shape[1] // len(linears)
    for expert in range(num_experts):
        for section, linear in enumerate(linears):
            rows = range(section * size, (section + 1) * size)
            yield f"{layer}.{naming.weight_name(expert, linear)}", _part(tensor, expert, rows)


def _part(fused: FileTensor, expert: int, rows: range) -> FileTensor:
    """Return the matrix that consists of these rows of one expert."""

    def read(block: Block) -> Tensor:
        row_slice, column_slice = block
        wanted = rows[row_slice]
        in_fused = (slice(expert, expert + 1), slice(wanted.start, wanted.stop), column_slice)
        return fused.read(in_fused)[0]

    name = f"{fused.name}[{expert}, {rows.start}:{rows.stop}]"
    return replace(fused, name=name, shape=(len(rows), fused.shape[2]), read=read)
