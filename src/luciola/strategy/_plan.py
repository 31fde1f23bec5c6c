"""From a model and one shape of feed to the stages that the devices run."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from luciola.strategy import _balance, _costs, _patterns
from luciola.strategy._capture import capture, state_of
from luciola.strategy._cuts import check_writes, crossings
from luciola.strategy._errors import StrategyError
from luciola.strategy._feeds import LOSS, Feed, Fetches
from luciola.strategy._placement import Placement, place_by_tags
from luciola.strategy._settings import Settings
from luciola.strategy._stage import Stage, build_stage
from luciola.strategy._values import propagate, remove_unused

_PHASES = 3


@dataclass
class Job:
    """One device's part of a plan."""

    stages: list[Stage]
    devices: list[int]  # of all stages
    sharers: dict[str, tuple[int, ...]]  # for each weight that gets a gradient, the devices that have it
    traced_on: torch.device
    autocast: torch.dtype | None
    is_training: bool


def device_of(model: nn.Module) -> torch.device:
    if lazy := [name for name, tensor in state_of(model).items() if nn.parameter.is_lazy(tensor)]:
        raise StrategyError(f"{lazy[0]} belongs to a lazy module and has no shape yet. Call the model once first.")
    devices = {tensor.device for tensor in state_of(model).values()} or {torch.device("cpu")}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise StrategyError(f"The model must lie on one real device, such as the CPU, but lies on {devices}.")
    return devices.pop()


class Plan:
    def __init__(
        self, model: nn.Module, feed: Feed, fetches: Fetches, settings: Settings, autocast: Any, is_training: bool
    ) -> None:
        self.fetches, self.is_training, self._settings, self._autocast = fetches, is_training, settings, autocast
        self._device, state = device_of(model), state_of(model)
        example = feed.example(self._device)
        self._inputs: dict[Any, Tensor] = state | dict(enumerate(example))
        settings.report_progress(0, _PHASES)
        with self._precision():
            self.module = capture(model, example, feed.arguments, fetches.select, is_training=is_training)
        settings.report_progress(1, _PHASES)
        if is_training and LOSS not in fetches.names:
            raise StrategyError(f"Training needs a loss. Return it under the name {LOSS!r}, or as the only scalar.")
        self._loss = fetches.names.index(LOSS) if is_training else None
        self.rewrites = self._rewrite(None if settings.is_training else state)
        self._check_loss()
        settings.report_progress(2, _PHASES)

    @contextlib.contextmanager
    def _precision(self) -> Iterator[None]:
        with torch.autocast(self._device.type, self._autocast, self._autocast is not None, cache_enabled=False):
            yield

    def _propagate(self) -> None:
        with self._precision():
            propagate(self.module, self._inputs, self._loss)
        remove_unused(self.module)

    def _rewrite(self, fixed_state: dict[str, Tensor] | None) -> dict[str, int]:
        for custom_op in self._settings.custom_ops:
            custom_op.apply(self.module.graph, is_training=self.is_training)
        self._propagate()
        counts, is_stale = {}, False
        for name, rewrite in self._settings.patterns.items():  # the built-in ones come first
            if rewrite is None:
                counts[name] = _patterns.apply_built_in(self.module.graph, name, fixed_state)
            else:
                if is_stale:
                    self._propagate()
                counts[name] = _patterns.apply_own(self.module, rewrite)
            is_stale = is_stale or counts[name] > 0 or rewrite is not None
        if is_stale:
            self._propagate()
        return {name: count for name, count in counts.items() if count}

    @property
    def loss(self) -> Any:
        return None if self._loss is None else self.module.graph.output_node().args[0][self._loss]  # type: ignore[index]

    def _check_loss(self) -> None:
        if self.loss is not None and self.loss.meta["val"].numel() != 1:
            raise StrategyError(f"The loss must be one number, but has the shape {list(self.loss.meta['val'].shape)}.")
        if self.loss is not None and not (self.loss.meta["needs_grad"] and self.loss.op != "placeholder"):
            raise StrategyError("The loss is not computed from any weight that requires a gradient.")

    @functools.cached_property
    def costs(self) -> dict[fx.Node, _costs.Cost]:
        with self._precision(), torch.inference_mode(False):
            return _costs.measure(self.module, self._inputs)

    def balanced_cuts(self, earlier: list[str]) -> list[str]:
        """The first call of each later stage. Those of an earlier plan stay if they can, so that no weights move."""
        graph = self.module.graph
        names, costs = [node.name for node in _balance.calls_of(graph)], _balance.cut_costs(graph)
        places = [names.index(name) for name in earlier if name in names]
        is_usable = len(set(places) - {0}) == self._settings.devices - 1 and np.isfinite(costs[places]).all()
        places = sorted(places) if is_usable else _balance.best_cuts(graph, self.costs, self._settings.devices)
        return [names[place] for place in places]

    def split(self, agree_on_cuts: Callable[["Plan"], list[str]]) -> None:
        settings, graph = self._settings, self.module.graph
        if settings.sharding == "manual":
            self.placement: Placement = place_by_tags(graph, settings)
        else:
            names = [node.name for node in _balance.calls_of(graph)]
            self.placement = _balance.place_at(graph, [names.index(name) for name in agree_on_cuts(self)])
        check_writes(graph, self.placement)
        handed, devices = crossings(self.placement, self.loss), self.placement.devices
        self.stages = [
            build_stage(
                self.module, self.placement, handed, i, self.loss, settings.planner_of(is_last_stage=i == len(handed))
            )
            for i in range(len(devices))
        ]
        self.holdings = [
            {name for stage in self.stages if devices[stage.index] == device for name in stage.state.values()}
            for device in range(settings.devices)
        ]
        settings.report_progress(_PHASES, _PHASES)

    def job_of(self, device: int) -> Job:
        trained = [
            node.meta["state"] for node in self.module.graph.nodes if "state" in node.meta and node.meta["needs_grad"]
        ]
        sharers = {name: tuple(d for d, names in enumerate(self.holdings) if name in names) for name in trained}
        stages = [stage for stage in self.stages if self.placement.devices[stage.index] == device]
        return Job(stages, self.placement.devices, sharers, self._device, self._autocast, self.is_training)

    @property
    def changed_state(self) -> set[str]:
        """What a run may write to."""
        inputs = [node.meta for node in self.module.graph.nodes if "state" in node.meta]
        return {meta["state"] for meta in inputs if meta["needs_grad"] or meta["is_written"]}
