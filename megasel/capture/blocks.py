"""Finding a model's repeated blocks."""

from collections import Counter
from collections.abc import Iterable, Iterator

from torch import nn

Blocks = type[nn.Module] | Iterable[nn.Module] | None
CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def choose_blocks(model: nn.Module, blocks: Blocks) -> dict[nn.Module, str]:
    """Each block with its name in `model`. Raises ValueError."""
    names = {module: name for name, module in model.named_modules()}
    if blocks is None:
        chosen = _repeated(model) or _repeated_anywhere(model)
    elif isinstance(blocks, type):
        chosen = [module for module in names if isinstance(module, blocks)]
    else:
        chosen = list(blocks) if isinstance(blocks, Iterable) else [blocks]
    if not chosen:
        found = "repeated blocks" if blocks is None else "such blocks"
        raise ValueError(
            f"{type(model).__name__} has no {found}; give blocks= the modules, or their class"
        )
    for block in chosen:
        if not isinstance(block, nn.Module) or block not in names:
            raise ValueError(f"blocks= holds a {type(block).__name__} that is not in the model")
        if inner := {*block.modules()}.intersection(chosen) - {block}:
            name = min(map(names.__getitem__, inner))
            raise ValueError(f"the block {name} lies inside another; give blocks= only one of them")
    return {block: names[block] or type(block).__name__ for block in chosen}


def _repeated(module: nn.Module) -> list[nn.Module]:
    """The outermost modules with weights whose class comes more than once in one container."""
    members: list[nn.Module] = []
    if isinstance(module, CONTAINERS):
        members = list(module.values() if isinstance(module, nn.ModuleDict) else module)
    # By name, since FSDP2 gives each module that it shards a class of its own.
    classes = Counter(type(member).__name__ for member in members)
    blocks = [m for m in members if classes[type(m).__name__] > 1 and _is_composite(m)]
    shapes = {tuple(weight.shape for weight in block.parameters()) for block in blocks}
    found = []
    for child in module.children():
        inner = _repeated(child)
        # If all of them differ and hold whole blocks, they are stages, as in a ResNet.
        is_stage = len(shapes) == len(blocks) and inner and min(map(_matrices, inner)) > 1
        found += [child] if child in blocks and not is_stage else inner
    return found


def _repeated_anywhere(model: nn.Module) -> list[nn.Module]:
    """For a model without such a container: the outermost modules whose class comes again."""
    classes = Counter(type(module).__name__ for module in model.modules())

    def outermost(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_block = classes[type(child).__name__] > 1 and _is_composite(child)
            yield from [child] if is_block else outermost(child)

    return list(outermost(model))


def _matrices(module: nn.Module) -> int:
    return sum(weight.dim() > 1 for weight in module.parameters())


def _is_composite(module: nn.Module) -> bool:
    is_leaf = type(module).__module__.startswith("torch.nn.") and not any(
        True for _ in module.children()
    )
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return not is_leaf and not is_list and any(True for _ in module.parameters())
