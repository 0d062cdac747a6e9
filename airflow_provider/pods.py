"""Reads and writes the size of a Kubernetes pod, for the executor's pods and the operators'."""

import copy
import math
import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from trident_flows.advisor.containers import Resources, fit, quantity
from trident_flows.advisor.handover import VARIABLE, Handover, decode
from trident_flows.advisor.pod_ending import end_record
from trident_flows.model.records import Attempt, Bounds, Declaration

if TYPE_CHECKING:
    from trident_flows.advisor.question import Answer

_FIELDS = {
    "memory_request": ("requests", "memory"),
    "memory_limit": ("limits", "memory"),
    "cpu_request": ("requests", "cpu"),
    "cpu_limit": ("limits", "cpu"),
}
# The figures that the user's own policies set on the pod last built, by container.
_set_by_policy: dict[str, set[str]] = {}


def figures(pod: Any) -> dict[str, Resources]:
    """By container."""
    return {container.name: resources_of(container.resources) for container in pod.spec.containers}


def note_policies(pod: Any, before: dict[str, Resources] | None) -> None:
    _set_by_policy.clear()
    for name, now in figures(pod).items():
        old = (before or {}).get(name, Resources())
        _set_by_policy[name] = {key for key in _FIELDS if getattr(old, key) != getattr(now, key)}


@dataclass
class Container:
    """The container that does a pod's work."""

    pod: Any
    name: str
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        containers = self.pod.spec.containers
        self.spec = next((each for each in containers if each.name == self.name), containers[0])
        self.written = self.sized = resources_of(self.spec.resources)

    def bounds(self, declared: Declaration, ceiling: int | None) -> Bounds:
        return Bounds(self.written.ceiling(declared, ceiling))

    def resize(self, declared: Declaration, answer: "Answer", match: bool, bounds: Bounds) -> None:
        ceiling = bounds.ceiling_for(declared)
        kept = _set_by_policy.get(self.spec.name, set())
        sized, self.notes = fit(
            self.written, declared, answer, match, ceiling, "memory_limit" not in kept
        )
        if kept:
            self.notes.append(f"a cluster policy set its {', '.join(sorted(kept))}, which stays")
        if "memory_request" in kept:
            kept = kept | {"memory_limit"}
        self.sized = replace(sized, **{key: getattr(self.written, key) for key in kept})
        for key, (section, resource) in _FIELDS.items():
            if (value := getattr(self.sized, key)) != getattr(self.written, key):
                self.set_figure(section, resource, quantity(key, value))

    def figure(self, section: str, resource: str) -> Any:
        return _section(self.spec.resources, section).get(resource)

    def set_figure(self, section: str, resource: str, value: str) -> None:
        from kubernetes.client import V1ResourceRequirements

        # A copy, because tasks may share the object that the user wrote.
        resources = copy.copy(self.spec.resources) or V1ResourceRequirements()
        setattr(resources, section, _section(resources, section) | {resource: value})
        self.spec.resources = resources

    def select_nodes(self, selector: dict[str, str]) -> None:
        """The user's own labels stand."""
        if selector:
            self.pod.spec.node_selector = selector | (self.pod.spec.node_selector or {})

    def hand_over(self, started: Attempt, answer: "Answer | None", report_to: str | None) -> None:
        from kubernetes.client import V1EnvVar

        is_granted = answer is not None and answer.is_informed
        started = replace(
            started,
            host=None,
            process=None,
            recommended_memory_bytes=answer.memory_bytes if answer and is_granted else None,
            granted_memory_bytes=self.sized.memory if is_granted else None,
            granted_cpus=self.sized.cpus if is_granted else None,
            memory_limit_bytes=self.sized.memory_limit,
        )
        others = [variable for variable in self.spec.env or () if variable.name != VARIABLE]
        value = Handover(started, report_to).encode()
        self.spec.env = [*others, V1EnvVar(name=VARIABLE, value=value)]

    def started(self) -> Attempt | None:
        """What `hand_over` wrote, perhaps in another process."""
        values = (variable.value for variable in self.spec.env or () if variable.name == VARIABLE)
        return handed.attempt if (handed := decode(next(values, None))) else None

    def ended(self, started: Attempt) -> Attempt | None:
        from kubernetes.client import ApiClient

        as_json = ApiClient().sanitize_for_serialization(self.pod.status)
        started = replace(started, host=self.pod.spec.node_name)
        return end_record(started, {"status": as_json}, self.spec.name, time.time())


def _section(resources: Any, name: str) -> dict[str, Any]:
    found = resources.get(name) if isinstance(resources, dict) else getattr(resources, name, None)
    return dict(found or {})


def resources_of(written: Any) -> Resources:
    from kubernetes.utils import parse_quantity

    found: dict[str, Any] = {}
    for key, (section, resource) in _FIELDS.items():
        if (text := _section(written, section).get(resource)) is not None:
            amount = parse_quantity(text)
            found[key] = (float(amount) if resource == "cpu" else math.ceil(amount)) or None
    return Resources(**found)
