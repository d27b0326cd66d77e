"""Flags that choose what is recomputed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from megasel.config.flag import flag, flags_set
from megasel.config.model import ModelConfig
from megasel.sizes import DEFAULT_ACTIVATION_BUDGET, parse_size

# How a run decides what to recompute:
#   none     keeps everything.
#   uniform  recomputes whole layers, in groups.
#   block    recomputes the first few layers of each chunk.
#   rule     follows --recompute-modules or --recompute-policy.
#   planner  finds the fastest plan within a budget.
#   file     follows --recompute-plan.
Mode = Literal["none", "uniform", "block", "rule", "planner", "file"]
Module = Literal["core_attn", "mlp", "layernorm", "moe", "moe_act", "shared_experts"]


def _parse_memory_budget(text: str) -> int | str:
    return text if text == "auto" else parse_size(text)


@dataclass(frozen=True)
class RecomputeConfig:
    """Recomputation."""

    recompute_granularity: Literal["none", "selective", "full", "uniform"] | None = flag(
        None,
        "none keeps every activation. selective profiles each op and uses the fastest plan within "
        "the budget. full keeps only each layer's input, and uniform only every N-th layer's. "
        "Default: selective if a budget is given, else none.",
    )
    recompute_activations: bool = flag(False, "Same as --recompute-granularity selective.")
    activation_budget: float | None = flag(
        None,
        "The layers keep at most this fraction of the activations that they would keep without "
        "recomputation. Implies selective. "
        f"Default: {DEFAULT_ACTIVATION_BUDGET}, unless --memory-budget is given.",
        above=0,
        at_most=1,
    )
    memory_budget: int | Literal["auto"] | None = flag(
        None,
        "Each rank's measured peak stays under this size, such as 70GiB. Implies selective. "
        "auto takes what the device has free, less a margin.",
        metavar="SIZE|auto",
        parse=_parse_memory_budget,
    )
    recompute_method: Literal["uniform", "block"] | None = flag(
        None,
        "How full recomputes. uniform (the default) recomputes groups of N layers. block "
        "recomputes only the first N layers of each pipeline chunk.",
    )
    recompute_num_layers: int | None = flag(
        None,
        "The N of --recompute-method and of uniform. Default: 1 with full, and 2 with "
        "--recompute-granularity uniform.",
        at_least=1,
    )
    recompute_modules: tuple[Module, ...] = flag(
        (), "With selective, recompute these modules as Megatron does, instead of planning."
    )
    moe_layer_recompute: bool = flag(
        False, "With experts, the same as selective with moe among the --recompute-modules."
    )
    recompute_policy: Literal["save-attention"] | None = flag(
        None,
        "With selective, keep softmax outputs, norm statistics and dropout masks, and recompute "
        "the rest. Needs --attention-backend unfused.",
    )
    recompute_plan: str | None = flag(None, "Use the plan in this file.", metavar="FILE")
    save_recompute_plan: str | None = flag(None, "Write the plan to this file.", metavar="FILE")
    recompute_verify: bool = flag(False, "Check each recomputed tensor against the forward pass.")

    @property
    def granularity(self) -> str:
        """The --recompute-granularity that was given, or else the one that other flags imply."""
        if self.recompute_granularity:
            return self.recompute_granularity
        if self.recompute_activations or self.activation_budget or self.memory_budget:
            return "selective"
        return "none"

    @property
    def mode(self) -> Mode:
        if self.recompute_plan:
            return "file"
        if self.granularity == "selective":
            return "rule" if self.recompute_modules or self.recompute_policy else "planner"
        if self.granularity == "none":
            return "none"
        return self.recompute_method or "uniform"

    @property
    def layers_per_group(self) -> int:
        """The value of --recompute-num-layers, or its default."""
        default = 2 if self.granularity == "uniform" else 1
        return self.recompute_num_layers or default

    @property
    def layers_per_replay(self) -> int:
        """The number of layers that are recomputed together. A plan file may say otherwise."""
        return self.layers_per_group if self.mode == "uniform" else 1

    @property
    def activation_fraction(self) -> float | None:
        """The activation budget or its default. It is None if only --memory-budget is given."""
        if self.activation_budget is None and self.memory_budget is None:
            return DEFAULT_ACTIVATION_BUDGET
        return self.activation_budget

    def with_layer_recompute_spelled_out(self) -> "RecomputeConfig":
        """Return the flags with those that --moe-layer-recompute stands for, if it is on."""
        if not self.moe_layer_recompute:
            return self
        modules = self.recompute_modules
        if "moe" not in modules:
            modules += ("moe",)
        granularity = self.recompute_granularity or "selective"
        return replace(self, recompute_granularity=granularity, recompute_modules=modules)

    def problems(self, model: ModelConfig) -> Iterator[str]:
        budget_flags = flags_set(self, "activation_budget", "memory_budget")
        modules_field = "moe_layer_recompute" if self.moe_layer_recompute else "recompute_modules"
        rule_flags = flags_set(self, modules_field, "recompute_policy")
        whole_layer_flags = flags_set(self, "recompute_method", "recompute_num_layers")
        granularity = self.granularity
        if self.recompute_plan:
            conflicting = budget_flags + rule_flags + whole_layer_flags
            if self.recompute_granularity not in (None, "selective"):
                conflicting.append(f"--recompute-granularity {granularity}")
            for name in conflicting:
                yield f"--recompute-plan already says what to recompute; drop it or {name}"
            return
        if granularity != "selective":
            for name in budget_flags + rule_flags + flags_set(self, "recompute_activations"):
                yield f"{name} needs --recompute-granularity selective, not {granularity}"
        if granularity not in ("full", "uniform"):
            for name in whole_layer_flags:
                yield f"{name} needs --recompute-granularity full, not {granularity}"
        if rule_flags:
            rule, *others = rule_flags + budget_flags
            if others:
                yield (
                    f"{rule} is a fixed rule and cannot be combined with {others[0]}; "
                    "drop one of them"
                )
        if self.recompute_method == "block":
            if granularity == "uniform":
                yield "--recompute-method block needs --recompute-granularity full, not uniform"
            elif self.recompute_num_layers is None:
                yield "--recompute-method block needs --recompute-num-layers N"
        if self.recompute_policy and model.fused_attention:
            yield (
                "--recompute-policy save-attention keeps softmax outputs, which fused attention "
                "never holds; add --attention-backend unfused"
            )
