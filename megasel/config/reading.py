"""Building a run's `Config` from a command line and its config files.

There are two steps. `read_config` converts each flag on its own, and `validated` checks the flags
together. In between, a command may fill in flags from a checkpoint or a Hugging Face model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from megasel.config import megatron
from megasel.config.chat import chat_problems, with_chat_flags
from megasel.config.commands import PlanConfig
from megasel.config.experts import FIELDS_THAT_NEED_EXPERTS
from megasel.config.flag import flags_of
from megasel.config.notices import inactive_flag_problems
from megasel.config.parser import Argument, Parsed
from megasel.config.recompute import RecomputeConfig
from megasel.config.run import Config, config_groups
from megasel.errors import raise_problems

_GRANULARITY = "--recompute-granularity"
_SELECTIVE_SWITCH = "--recompute-activations"
_PLAN_FILE = "--recompute-plan"
_FIXED_POLICIES = frozenset({"--recompute-modules", "--recompute-policy"})
_BUDGETS = frozenset({"--activation-budget", "--memory-budget"})
# These recompute flags suit every mode, so the command line's mode never cancels them.
_MODE_INDEPENDENT = frozenset({"--save-recompute-plan", "--recompute-verify"})

_WordsByFlag = Mapping[str, tuple[str, ...]]


def parse_config(argv: Sequence[str], world_size: int = 1) -> Config:
    """Return the validated configuration of a run on `world_size` ranks."""
    config, parsed = read_config(argv)
    return validated(replace(config, world_size=world_size), parsed)


def read_config(argv: Sequence[str], extra_groups: Sequence[type] = ()) -> tuple[Config, Parsed]:
    """Convert the flags, without checking them together and without raising their problems.

    The returned `Parsed` holds those problems, and can build each group in `extra_groups`.
    """
    parsed = Parsed(argv)
    arguments = megatron.respelled(parsed.arguments, parsed.problems)
    arguments = _effective_arguments(arguments)
    arguments, parsed.ignored = megatron.sort_arguments(arguments, parsed.problems)
    ignored = [argument.name for argument in parsed.ignored]
    if PlanConfig not in extra_groups:
        # One file may serve both `megasel plan` and the training command that it prints.
        plan_flags = {flag.name for flag in flags_of(PlanConfig)}
        in_files = [each.name for each in arguments if each.file and each.name in plan_flags]
        arguments = [each for each in arguments if each.name not in in_files]
        ignored += in_files
    parsed.arguments = arguments
    groups = config_groups()
    parsed.convert([*groups.values(), *extra_groups], megatron.RESPELLED_NAMES, megatron.ADVICE)
    config = Config(
        **{name: parsed.build(group) for name, group in groups.items()},
        given=frozenset(parsed.values),
        in_command=frozenset(parsed.values),
        ignored_flags=tuple(ignored),
    )
    return with_chat_flags(config), parsed


def validated(config: Config, parsed: Parsed) -> Config:
    """Raise all problems of the flags at once, or return the final configuration.

    Call it once the model is known, whether from flags, a checkpoint or `--init-from-hf`.
    """
    config = with_settled_expert_flags(config)
    problems = [*config.problems(), *inactive_flag_problems(config), *chat_problems(config)]
    if config.model.num_experts:
        problems += megatron.refusals_with_experts(parsed.ignored)
    if _te_activation_changes_gelu(config):
        if config.run.init_from_hf:
            problems.append(
                f"--use-te-activation-func contradicts {config.run.init_from_hf}, which has the "
                "exact GELU; drop it"
            )
        model = replace(config.model, openai_gelu=True)
        config = replace(config, model=model, given=config.given | {"openai_gelu"})
    # An invalid flag has its default, and a complaint about that default would only mislead.
    problems = [each for each in problems if parsed.invalid_flags.isdisjoint(each.split())]
    raise_problems([*parsed.problems, *problems])
    return config


def with_settled_expert_flags(config: Config) -> Config:
    """Return the flags for experts as they apply, now that the model is known.

    A dense model has the defaults of them all, so that they never tell two of its runs apart.
    """
    if config.model.num_experts:
        return replace(config, recompute=config.recompute.with_layer_recompute_spelled_out())
    defaults = Config().flag_values()
    return config.with_flag_values({name: defaults[name] for name in FIELDS_THAT_NEED_EXPERTS})


def _te_activation_changes_gelu(config: Config) -> bool:
    """Return whether the user's --use-te-activation-func replaces an exact GELU.

    Transformer Engine's GELU is the tanh form, but its SwiGLU is the usual one.
    """
    is_asked = config.run.use_te_activation_func and "use_te_activation_func" in config.given
    return is_asked and config.model.exact_gelu


def _effective_arguments(arguments: list[Argument]) -> list[Argument]:
    """Keep the last argument of each name, except for the cancelled recompute flags of a file."""
    last_by_name = {argument.name: argument for argument in arguments}
    on_command_line = {each.name: each.words for each in arguments if each.file is None}
    in_files = {each.name: each.words for each in arguments if each.file}
    if _BUDGETS & in_files.keys() and not {_GRANULARITY, _SELECTIVE_SWITCH} & in_files.keys():
        # A file's budget implies selective. That is spelled out, so that it outlasts the budget
        # when the command line replaces the budget by a rule.
        implied = Argument(_GRANULARITY, ("selective",), "the config file")
        in_files[_GRANULARITY] = implied.words
        last_by_name.setdefault(_GRANULARITY, implied)
    cancelled = _cancelled_file_flags(on_command_line, in_files)
    return [
        argument
        for argument in last_by_name.values()
        if argument.file is None or argument.name not in cancelled
    ]


def _cancelled_file_flags(on_command_line: _WordsByFlag, in_files: _WordsByFlag) -> set[str]:
    """Return the recompute flags that do not count in a file, given those on the command line.

    Without this, `--recompute-granularity full` would clash with a recipe's `--memory-budget`.
    """
    mode_flags = {flag.name for flag in flags_of(RecomputeConfig)} - _MODE_INDEPENDENT
    typed_choices = {_GRANULARITY, _PLAN_FILE, *_FIXED_POLICIES} & on_command_line.keys()
    if any(on_command_line[name] != in_files.get(name) for name in typed_choices):
        if typed_choices <= _FIXED_POLICIES:
            # A fixed policy works within the granularity that the file gives.
            return mode_flags - {_GRANULARITY, _SELECTIVE_SWITCH}
        return mode_flags
    if _BUDGETS & on_command_line.keys():
        # A budget chooses the planner, so only what suits the planner stays.
        kept = {*_BUDGETS, _SELECTIVE_SWITCH}
        if in_files.get(_GRANULARITY) == ("selective",):
            kept.add(_GRANULARITY)
        return mode_flags - kept
    return set()
