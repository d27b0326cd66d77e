"""The settings that an answer of `megasel plan` holds for, and who chose each of them."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

from megasel.config.flag import flag_name
from megasel.config.recompute import RecomputeConfig
from megasel.config.run import Config, config_groups
from megasel.costs.hardware import FALLBACK_GPU, recognize
from megasel.search.dry_run import DryRun
from megasel.search.findings import Findings, Source, Unchosen
from megasel.search.layouts import EP, ETP, SEARCHED
from megasel.sizes import format_size
from megasel.tables import format_table

# With --init-from-hf, the model's configuration always decides these fields.
SHAPE_FIELDS = ("num_layers", "hidden_size", "num_attention_heads")
# Any of several fields can decide each of these settings. The table names the first one's flag.
BATCH_FIELDS = ("global_batch_size", "step_batch_size_schedule")
ZERO_FIELDS = ("data_parallel_sharding_strategy", "use_distributed_optimizer")
RECOMPUTE_FIELDS = (
    "recompute_granularity",
    "recompute_activations",
    "recompute_plan",
    "activation_budget",
    "memory_budget",
)
# How the table names each source.
SOURCE_LABELS = {
    "given": "you",
    "model": "the model",
    "checkpoint": "the checkpoint",
    "tokenizer": "the tokenizer",
    "hardware": "the hardware",
    "search": "the search",
    "default": "DEFAULT",
    "guess": "GUESS",
}
# If nobody chose one of these settings, the plan is likely to be for another run than the user's.
DECISIVE_SETTINGS = (
    *SHAPE_FIELDS,
    "seq_length",
    "precision",
    "micro_batch_size",
    "vocab_size",
    "hardware",
)


class Assumption(NamedTuple):
    """One setting that a plan holds for."""

    # The table shows `title` and `text`. The JSON has `value`.
    title: str
    value: Any
    text: str
    source: Source | Unchosen
    # The flag that changes the setting.
    flag: str


def assumptions_of(
    run: DryRun, asked: Config, findings: Findings, is_search: bool
) -> dict[str, Assumption]:
    """Return the settings of `run`, by their keys in the JSON.

    `asked` is what the user's flags say, before any search has changed them.
    """
    config = run.config
    model = config.model
    parallel = config.parallel
    sources = _Sources(asked, findings.has_checkpoint, _searched_fields(config, asked, is_search))

    def count(title: str, value: int, *fields: str) -> Assumption:
        return Assumption(title, value, f"{value:,}", sources.of(*fields), flag_name(fields[0]))

    def word(title: str, value: str, *fields: str) -> Assumption:
        return Assumption(title, value, value, sources.of(*fields), flag_name(fields[0]))

    vocabulary = count("vocabulary", run.vocab_size, "vocab_size")
    attention = "fused" if model.fused_attention else "unfused"
    recomputation = _recomputation_text(config.recompute)
    memory = Assumption(
        title="memory per rank",
        value=run.available_bytes,
        text=format_size(run.available_bytes),
        source="given" if config.recompute.memory_budget == run.available_bytes else "hardware",
        flag="--memory-budget",
    )
    experts = {
        "num_experts": count("experts", model.num_experts, "num_experts"),
        "moe_router_topk": count("experts per token", model.moe_router_topk, "moe_router_topk"),
        "expert_parallel": count("expert ranks", parallel.ep, EP),
        "expert_tensor_parallel": count("ranks per expert", parallel.etp, ETP),
    }
    return {
        "num_layers": count("layers", model.num_layers, "num_layers"),
        "hidden_size": count("hidden size", model.hidden_size, "hidden_size"),
        "num_attention_heads": count("heads", model.num_attention_heads, "num_attention_heads"),
        "vocab_size": vocabulary._replace(source=findings.vocabulary_source),
        "seq_length": count("sequence length", model.seq_length, "seq_length"),
        "precision": word("precision", config.precision.dtype_name, "bf16", "fp16", "fp64"),
        "attention": word("attention", attention, "attention_backend", "use_flash_attn"),
        "micro_batch_size": count("microbatch", config.run.micro_batch_size, "micro_batch_size"),
        "global_batch_size": count("global batch", config.global_batch_size, *BATCH_FIELDS),
        "train_iters": count("iterations", config.train_iters, "train_iters", "train_samples"),
        "recomputation": word("recomputation", recomputation, *RECOMPUTE_FIELDS),
        "world_size": count("ranks", config.world_size, "world_size"),
        "gpus_per_node": count("ranks per node", run.machine.ranks_per_node, "gpus_per_node"),
        "tensor_parallel": count("tensor ranks", parallel.tp, "tensor_model_parallel_size"),
        "context_parallel": count("context ranks", parallel.cp, "context_parallel_size"),
        "pipeline_parallel": count("pipeline stages", parallel.pp, "pipeline_model_parallel_size"),
        **(experts if model.num_experts else {}),
        "zero_stage": count("ZeRO stage", config.zero_stage, *ZERO_FIELDS),
        "hardware": word("hardware", run.device_name, "hardware"),
        "available_bytes": memory,
        **_bandwidths(run),
    }


def _searched_fields(planned: Config, asked: Config, is_search: bool) -> set[str]:
    """Return the fields whose values in `planned` a search has chosen."""
    fields = set(SEARCHED) - asked.given if is_search else set()
    if planned.parallel.use_distributed_optimizer:
        # That flag decides the ZeRO stage, which the search has then left alone.
        fields.discard("data_parallel_sharding_strategy")
    if planned.recompute.memory_budget != asked.recompute.memory_budget:
        fields.add("memory_budget")
    return fields


@dataclass(frozen=True)
class _Sources:
    """Tells where the values of a run's flags come from."""

    config: Config
    has_checkpoint: bool
    # The fields that a search has chosen, whatever the flags said.
    searched: Collection[str]

    def of(self, *fields: str) -> Source | Unchosen:
        """Return the source of a setting that any of these `fields` can decide."""
        is_imported = bool(self.config.run.init_from_hf)
        if any(name in self.searched for name in fields):
            return "search"
        if any(name in self.config.given for name in fields):
            return "given"
        if is_imported and fields[0] in SHAPE_FIELDS:
            return "model"
        if self.has_checkpoint and self._is_from_checkpoint(fields):
            return "checkpoint"
        if is_imported and not all(map(self._has_default_value, fields)):
            return "model"
        return "default"

    def _is_from_checkpoint(self, fields: tuple[str, ...]) -> bool:
        """Return whether the checkpoint has decided a setting that the user did not give."""
        config = self.config
        if any(
            name in config.inherited_model_fields or name in config.inherited_run_fields
            for name in fields
        ):
            return True
        # A checkpoint also decides the model's settings, unless a new run imports the model.
        describes_model = fields[0] in vars(config.model)
        return describes_model and not (config.run.init_from_hf and config.checkpoint.finetune)

    def _has_default_value(self, name: str) -> bool:
        for section, section_class in config_groups().items():
            values = vars(getattr(self.config, section))
            if name in values and values[name] != getattr(section_class, name):
                return False
        return True


def _recomputation_text(flags: RecomputeConfig) -> str:
    if flags.recompute_plan:
        return "plan file"
    if flags.mode == "planner" and flags.activation_fraction:
        return f"selective, keeping at most {flags.activation_fraction:g}"
    return flags.granularity


def _bandwidths(run: DryRun) -> dict[str, Assumption]:
    """Return the bandwidths between GPUs that the run relies on.

    Those between CPU ranks are measured, and so are no assumptions.
    """
    if run.device_type != "cuda":
        return {}
    known = run.hardware or recognize(run.device)
    hardware = known or FALLBACK_GPU
    bandwidths = {}
    if run.config.world_size > 1:
        bandwidths["link_bandwidth"] = _bandwidth(
            "links in a node", hardware.link_bandwidth, "hardware" if known else "guess"
        )
    if run.config.world_size > run.machine.ranks_per_node:
        bandwidths["network_bandwidth"] = _bandwidth(
            "network per rank",
            hardware.network_bandwidth,
            "hardware" if hardware.is_from_file else "default",
        )
    return bandwidths


def _bandwidth(title: str, bytes_per_second: float, source: Source | Unchosen) -> Assumption:
    text = f"{bytes_per_second / 1e9:g} GB/s"
    return Assumption(title, bytes_per_second, text, source, "--hardware FILE.toml")


def assumptions_json(assumptions: dict[str, Assumption]) -> dict[str, Any]:
    return {
        key: {"value": each.value, "source": each.source, "flag": each.flag}
        for key, each in assumptions.items()
    }


def assumptions_text(assumptions: dict[str, Assumption]) -> str:
    rows = [["setting", "value", "from", "flag"]]
    for each in assumptions.values():
        rows.append([each.title, each.text, SOURCE_LABELS[each.source], each.flag])
    table = format_table(rows, left=range(4))
    return f"This plan assumes the following, and reads no data:\n{table}"


def unchosen_text(assumptions: dict[str, Assumption]) -> str:
    """Return a sentence on the decisive settings that nobody chose, or "" if there are none."""
    unchosen = [
        f"{each.title} {each.text}"
        for key, each in assumptions.items()
        if key in DECISIVE_SETTINGS and each.source in ("default", "guess")
    ]
    if not unchosen:
        return ""
    return f"That is with settings that you did not give: {', '.join(unchosen)}."
