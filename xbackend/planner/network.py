"""Estimates the time of collectives and transfers along one parallel axis, from the cluster's topology.

An axis is one kind of parallelism: tensor, context, expert, data or pipeline. The model is bytes over bandwidth, plus a
latency for each call. `Hardware` gives the bandwidths in gigabytes per second: `link_gbps` within a node, and
`network_gbps` between nodes.
"""

import math
from dataclasses import dataclass, replace

from xbackend.hardware.table import Hardware

#: The fraction of its rated bandwidth that a link reaches.
LINK_EFFICIENCY = 0.8
#: The latency of one step of a collective, inside a node and between nodes.
_LINK_LATENCY_SECONDS = 3e-6
_NETWORK_LATENCY_SECONDS = 1e-5


@dataclass(frozen=True, kw_only=True)
class AxisGroup:
    """The process group of one parallel axis: `size` ranks, whose global ranks are `stride` apart."""

    size: int
    stride: int
    hardware: Hardware
    ranks_per_node: int

    def collective_seconds(self, total_bytes: float, *, collectives: float, is_ring: bool = True) -> float:
        """Return the time of `collectives` calls whose unsharded tensors have `total_bytes` in all.

        An all-gather and a reduce-scatter go around a ring. An all-to-all does not.
        """
        if self.size == 1 or not total_bytes:
            return 0

        members_per_node = self._members_per_node()
        nodes = self.size / members_per_node
        latency = (members_per_node - 1) * _LINK_LATENCY_SECONDS + math.log2(nodes) * _NETWORK_LATENCY_SECONDS

        if is_ring:
            return self._ring_seconds(total_bytes) + collectives * latency
        return self._all_to_all_seconds(total_bytes) + collectives * latency

    def send_seconds(self, message_bytes: float) -> float:
        """Return the time to send to the next rank of the group. If the group spans nodes, so does the slowest pair."""
        if self.size == 1:
            return 0

        is_on_one_node = self._members_per_node() == self.size
        pair = replace(self, size=2, stride=self.stride if is_on_one_node else self.ranks_per_node)
        # A send takes as long as an all-to-all of a pair in which each rank sends that many bytes.
        return pair.collective_seconds(2 * message_bytes, collectives=1, is_ring=False)

    def _members_per_node(self) -> int:
        """Return how many of the group's ranks are on one node."""
        return min(self.size, max(self.ranks_per_node // self.stride, 1))

    def _ring_seconds(self, total_bytes: float) -> float:
        """Return the time of a ring's transfers, over the slowest kind of link that the group crosses."""
        members_per_node = self._members_per_node()
        rates = []
        if members_per_node > 1:
            rates.append(self._link_bytes_per_second())
        if members_per_node < self.size:
            # Rings leave a node through the network adapters of all the group's members there.
            rates.append(members_per_node * self._network_bytes_per_second())

        # A rank does not send its own share.
        return total_bytes * (1 - 1 / self.size) / min(rates)

    def _all_to_all_seconds(self, total_bytes: float) -> float:
        """Return the time of an all-to-all's transfers. Those within the node and those that leave it run at once."""
        members_per_node = self._members_per_node()
        bytes_per_member = total_bytes / self.size

        between_nodes = bytes_per_member * (self.size - members_per_node) / self._network_bytes_per_second()
        if members_per_node == 1:
            return between_nodes
        within_node = bytes_per_member * (members_per_node - 1) / self._link_bytes_per_second()
        return max(within_node, between_nodes)

    def _link_bytes_per_second(self) -> float:
        """Return the bandwidth from one rank to the group's other members on its node."""
        hardware = self.hardware
        used_links = 1.0
        if hardware.topology == "mesh":
            # Without a switch a device has one link to each neighbour, so a small group leaves most links idle.
            used_links = (self._members_per_node() - 1) / max(hardware.devices_per_node - 1, 1)
        return hardware.link_gbps * min(used_links, 1) * 1e9 * LINK_EFFICIENCY

    def _network_bytes_per_second(self) -> float:
        return self.hardware.network_gbps * 1e9 * LINK_EFFICIENCY
