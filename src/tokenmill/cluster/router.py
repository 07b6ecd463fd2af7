"""Tells Ray which replica should get a request: the one that has seen its prefix."""

from typing import Any

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from tokenmill.cluster.affinity import History, best


class PrefixRouter(RequestRouter):
    """It lives in the ingress, so it sees every request."""

    def initialize_state(self, **_: Any) -> None:
        self._histories: dict[ReplicaID, History] = {}

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        # A replica that has been restarted has a new id, and so an empty history.
        ids = [replica.replica_id for replica in candidate_replicas]
        self._histories = {id: self._histories.get(id) or History() for id in ids}
        marks = pending_request.kwargs.get("marks", ()) if pending_request else ()
        first = candidate_replicas[best([*self._histories.values()], marks)]
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True
        return [[first], candidate_replicas]  # the others, if the first is full or silent

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: Any
    ) -> None:
        if history := self._histories.get(replica_id):
            history.open.add(pending_request.metadata.internal_request_id)
            history.add(pending_request.kwargs.get("marks", ()))

    def on_request_completed(self, replica_id: ReplicaID, internal_request_id: str) -> None:
        if history := self._histories.get(replica_id):
            history.open.discard(internal_request_id)
