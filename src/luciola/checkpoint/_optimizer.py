"""An optimizer's state, stored by the names of its parameters.

PyTorch numbers parameters from 0 in each optimizer, so two stages of a pipeline would claim the same numbers. By name,
the ranks' states unite as mappings do, and any other split finds its own.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from luciola.checkpoint._errors import CheckpointError
from luciola.checkpoint._manifest import checksum

_WRAPPERS = ("module", "_orig_mod")


def wrapper_prefix(keys: Iterable[Any]) -> str:
    """What DistributedDataParallel and torch.compile have put before every key."""
    paths = [key.split(".")[:-1] if isinstance(key, str) else [] for key in keys]
    prefix = ""
    for parts in zip(*paths, strict=False):
        if parts[0] not in _WRAPPERS or len(set(parts)) > 1:
            break
        prefix += f"{parts[0]}."
    return prefix


def parameter_names(slots: dict[str, Any]) -> dict[Tensor, str]:
    names: dict[Tensor, str] = {}
    for slot, model in slots.items():
        named = dict(model.named_parameters()) if isinstance(model, torch.nn.Module) else {}
        start = len(wrapper_prefix(named))
        for name, parameter in named.items():
            names.setdefault(parameter, name[start:] if slot == "model/0" else f"{slot}:{name[start:]}")
    return names


def parameters_of(optimizer: Any, state: Any, names: dict[Tensor, str]) -> dict[Any, tuple[str, Tensor]] | None:
    """The name and tensor for each number in `state`, or None if the state is not laid out as PyTorch's is."""
    try:
        groups = zip(state["param_groups"], optimizer.param_groups, strict=True)
        pairs = [pair for packed, live in groups for pair in zip(packed["params"], live["params"], strict=True)]
        numbered = {number: (names.get(tensor, f"#{number}"), tensor) for number, tensor in pairs}
        return numbered if len(numbered) == len(pairs) and set(state["state"]) <= set(numbered) else None
    except (AttributeError, LookupError, TypeError, ValueError):
        return None


def _extras(state: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state.items() if key not in ("state", "param_groups")}


def by_name(state: dict[str, Any], parameters: dict[Any, tuple[str, Tensor]]) -> dict[str, Any]:
    groups = {}
    for index, group in enumerate(state["param_groups"]):
        options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        labels = group.get("param_names") or [None] * len(group["params"])
        members = {parameters[number][0]: label for number, label in zip(group["params"], labels, strict=True)}
        # Ranks' groups become one only if their options are the same.
        plain = {key: value.tolist() if isinstance(value, Tensor) else value for key, value in options.items()}
        groups[f"{index}-{checksum(ascii(plain).encode())[:8]}"] = {"options": options, "params": members}
    named = {parameters[number][0]: values for number, values in state["state"].items()}
    return {"state": named, "param_groups": groups, **_extras(state)}


def by_number(stored: dict[str, Any]) -> dict[str, Any]:
    """The state dict of one optimizer over all the parameters."""
    numbers: dict[str, int] = {}
    groups = []
    for _, group in sorted(stored["param_groups"].items(), key=lambda item: int(item[0].partition("-")[0])):
        members = {name: label for name, label in group["params"].items() if name not in numbers}
        if members or not group["params"]:
            numbers |= {name: number for number, name in enumerate(members, len(numbers))}
            groups.append(group["options"] | {"params": [numbers[name] for name in members]})
            if any(members.values()):
                groups[-1]["param_names"] = list(members.values())
    state = {numbers[name]: values for name, values in stored["state"].items()}
    return {"state": state, "param_groups": groups, **_extras(stored)}


def stored_names(groups: dict[str, Any], parameters: dict[Any, tuple[str, Tensor]]) -> dict[Any, str]:
    """The stored name for each of a live optimizer's numbers."""
    stored = dict.fromkeys(name for group in groups.values() for name in group["params"])
    missing = [name for name, _ in parameters.values() if name not in stored]
    if not missing:
        return {number: name for number, (name, _) in parameters.items()}
    if len(stored) == len(parameters) and any(name.startswith("#") for name in (*stored, *missing)):
        return dict(zip(parameters, stored, strict=True))  # one side has no names, so go by order as PyTorch does
    raise CheckpointError(
        f"The checkpoint's optimizer lacks the parameters {missing[:5]}. Was it saved for this model?"
    )


def for_live(stored: dict[str, Any], live: dict[str, Any], names: dict[Any, str]) -> dict[str, Any]:
    """The state dict for an optimizer whose present one is `live`."""
    homes = {name: key for key, group in reversed(stored["param_groups"].items()) for name in group["params"]}
    options = {name: stored["param_groups"][key]["options"] for name, key in homes.items()}
    groups = []
    for group in live["param_groups"]:
        kinds = {homes[names[number]].partition("-")[2]: names[number] for number in group["params"]}
        if len(kinds) > 1:
            raise CheckpointError(
                f"The parameters {list(kinds.values())[:5]} share a group of the optimizer, but were saved in groups "
                "with different options. Group them as they were, or resume without the optimizer."
            )
        own = {key: group[key] for key in ("params", "param_names") if key in group}
        groups.append(options[names[group["params"][0]]] | own if group["params"] else group)
    state = {number: stored["state"][name] for number, name in names.items() if name in stored["state"]}
    return {"state": state, "param_groups": groups, **_extras(stored)}
