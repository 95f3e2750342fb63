"""Chooses the hosts of the environment actors, which run users' tools and the code that the model writes.

Nodes that are labelled for environments take them all, and nothing else of a run. A cluster without such nodes gives
them the hosts on which a runaway tool can do the least harm.
"""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from cluster.nodes import ENVIRONMENTS, ROLE, Node, chips_of, is_for_environments, most_environments, name_of
from cluster.plan.environments import ENVIRONMENT_CPUS

log = logging.getLogger("paceline")


class EnvironmentHosts:
    def __init__(self) -> None:
        self._placed = 0
        """The number of actors that have been sent to a node of our choice. Equally good nodes take turns."""
        self._shared: set[str] = set()
        """The hosts with chips that the log has named."""

    def claim(self, nodes: Sequence[Node], learner_nodes: Collection[str], grows: bool) -> dict[str, Any]:
        """Returns Ray's options for one more actor. `grows` says that the cluster autoscales."""
        labelled = list(filter(is_for_environments, nodes))
        if most_environments(nodes):
            # A pod of our manifests is sized for one actor, so a further actor makes the autoscaler add a pod.
            return _on_labelled_nodes(ENVIRONMENT_CPUS)
        if labelled and grows:
            return _on_labelled_nodes(min(ENVIRONMENT_CPUS, *(node["Resources"].get("CPU", 0) for node in labelled)))
        if labelled:
            return _on_labelled_nodes(cpus=0)
        # If the node goes first, Ray fails the actor, and its replacement chooses again.
        node = self._choose(nodes, learner_nodes)
        return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)}

    def _choose(self, nodes: Sequence[Node], learner_nodes: Collection[str]) -> Node:
        def drawbacks(node: Node) -> tuple[bool, bool, bool]:
            # By Ray's convention, a node without CPUs is a head that is to be kept free of work.
            return node["NodeID"] in learner_nodes, not node["Resources"].get("CPU"), chips_of(node) > 0

        least = min(map(drawbacks, nodes))
        best = [node for node in nodes if drawbacks(node) == least]
        node = best[self._placed % len(best)]
        self._placed += 1
        if chips_of(node) and node["NodeID"] not in self._shared:
            self._shared.add(node["NodeID"])
            whose = "the learner's host" if node["NodeID"] in learner_nodes else "a host with chips"
            log.info(
                f"Environments share {whose}, {name_of(node)}. To keep tools and the model's code away from it, add a "
                f"node with `ray start --labels={ROLE}={ENVIRONMENTS}`."
            )
        return node


def _on_labelled_nodes(cpus: float) -> dict[str, Any]:
    return {"num_cpus": cpus, "label_selector": {ROLE: ENVIRONMENTS}, "scheduling_strategy": "SPREAD"}
