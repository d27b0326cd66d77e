"""Finding a model's blocks and its output layer.

By default the blocks are the model's layers: the members of a `ModuleList`, `ModuleDict` or
`Sequential` that has several members of one class.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from torch import nn

# What `blocks=` accepts: a class, the modules themselves, or None for the model's layers.
BlockChoice = type[nn.Module] | Iterable[nn.Module] | None
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def choose_blocks(model: nn.Module, blocks: BlockChoice) -> dict[nn.Module, str]:
    """Return each block with its name in `model`. Raise ValueError if the choice is unusable."""
    names = {module: name for name, module in model.named_modules()}
    if blocks is None:
        chosen = _find_layers(model) or _find_repeated_anywhere(model)
    elif isinstance(blocks, type):
        chosen = [module for module in names if isinstance(module, blocks)]
    elif isinstance(blocks, Iterable):
        chosen = list(blocks)
    else:
        chosen = [blocks]
    if not chosen:
        missing = "repeated blocks" if blocks is None else "such blocks"
        raise ValueError(
            f"{type(model).__name__} has no {missing}; give blocks= the modules, or their class"
        )
    for block in chosen:
        if not isinstance(block, nn.Module) or block not in names:
            raise ValueError(f"blocks= holds a {type(block).__name__} that is not in the model")
        nested = set(block.modules()).intersection(chosen) - {block}
        if nested:
            name = min(names[module] for module in nested)
            raise ValueError(f"the block {name} lies inside another; give blocks= only one of them")
    return {block: names[block] or type(block).__name__ for block in chosen}


def find_output_layer(model: nn.Module, blocks: Iterable[nn.Module]) -> nn.Linear | None:
    """Return the widest linear layer outside of the blocks, among those that widen their input."""
    inside = {module for block in blocks for module in block.modules()}
    layers = [
        each for each in model.modules() if isinstance(each, nn.Linear) and each not in inside
    ]
    widening = [layer for layer in layers if layer.out_features > layer.in_features]
    return max(widening, key=lambda layer: layer.out_features, default=None)


def find_outer_modules(model: nn.Module, planned: Iterable[nn.Module]) -> dict[nn.Module, str]:
    """Return the largest modules that have nothing in common with the `planned` ones, by name.

    These are embeddings, stems and final norms. A single layer of torch's is left out, since it
    saves only its input.
    """
    inside = {module for each in planned for module in each.modules()}
    outer: dict[nn.Module, str] = {}
    for name, module in model.named_modules():
        members = set(module.modules())
        if name and inside.isdisjoint(members) and could_be_block(module):
            outer[module] = name
            inside |= members
    return outer


def _find_layers(module: nn.Module) -> list[nn.Module]:
    """Return the repeated blocks in `module`, and the layers whose class occurs only once."""
    repeated = _repeated_members(module)
    layers = []
    for child in module.children():
        if child in repeated:
            is_layer = not _is_stage(child, repeated)
        else:
            is_layer = _is_unique_layer(child, module, has_repeated_siblings=bool(repeated))
        if is_layer:
            layers.append(child)
        else:
            layers += _find_layers(child)
    return layers


def _find_repeated(module: nn.Module) -> list[nn.Module]:
    """Return the outermost blocks in `module` whose class occurs several times in one container."""
    repeated = _repeated_members(module)
    blocks = []
    for child in module.children():
        if child in repeated and not _is_stage(child, repeated):
            blocks.append(child)
        else:
            blocks += _find_repeated(child)
    return blocks


def _find_repeated_anywhere(model: nn.Module) -> list[nn.Module]:
    """Return the outermost modules whose class occurs twice, for a model without containers."""
    class_counts = Counter(type(module).__name__ for module in model.modules())

    def outermost(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if class_counts[type(child).__name__] > 1 and could_be_block(child):
                yield child
            else:
                yield from outermost(child)

    return list(outermost(model))


def _repeated_members(container: nn.Module) -> list[nn.Module]:
    """Return the members of a container that could be blocks, and whose class it has twice."""
    # Unlike `children()`, iterating gives a shared layer once for each place that it has.
    if isinstance(container, nn.ModuleDict):
        members = list(container.values())
    elif isinstance(container, nn.ModuleList | nn.Sequential):
        members = list(container)
    else:
        return []
    # Classes are compared by name, since FSDP2 gives each module that it shards a class of its own.
    class_counts = Counter(type(member).__name__ for member in members)
    repeated = [member for member in members if class_counts[type(member).__name__] > 1]
    return [member for member in repeated if could_be_block(member)]


def _is_unique_layer(module: nn.Module, parent: nn.Module, has_repeated_siblings: bool) -> bool:
    """Return whether a module is a layer, although its parent has no other of its class."""
    if not (isinstance(parent, CONTAINERS) and could_be_block(module)):
        return False
    if not (has_repeated_siblings or isinstance(parent, nn.ModuleList)):
        return False  # Alone in a Sequential, it may be a stem or a head.
    # If it contains repeated blocks, it is a stage of the model and not a layer.
    return _is_transformers_layer(module) or not _find_repeated(module)


def _is_stage(module: nn.Module, repeated: list[nn.Module]) -> bool:
    """Return whether a repeated module is a stage, as in a ResNet, and not a block.

    Stages contain whole blocks, and no two of them have the same shapes of weights.
    """
    inner_blocks = _find_repeated(module)
    if not inner_blocks or min(map(_count_matrices, inner_blocks)) < 2:
        return False
    shapes = {tuple(weight.shape for weight in each.parameters()) for each in repeated}
    return len(shapes) == len(repeated)


def _is_transformers_layer(module: nn.Module) -> bool:
    """Return whether the module has the base class with which transformers marks its layers."""
    return any(base.__name__ == "GradientCheckpointingLayer" for base in type(module).__mro__)


def _count_matrices(module: nn.Module) -> int:
    return sum(weight.dim() > 1 for weight in module.parameters())


def could_be_block(module: nn.Module) -> bool:
    """Return whether the module has weights, can be called, and is more than a single layer."""
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False
    is_from_torch = type(module).__module__.startswith("torch.nn.")
    has_children = next(module.children(), None) is not None
    has_weights = next(module.parameters(), None) is not None
    return has_weights and (has_children or not is_from_torch)
