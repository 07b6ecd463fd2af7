"""The Serve application: how many replicas there are, and what each may use."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from tokenmill.cluster.ingress import Ingress
from tokenmill.cluster.replica import Replica
from tokenmill.server import Catalog, Settings

_REQUESTS_PER_REPLICA = 8  # With more on average, Ray adds a replica.
_QUIET = {"enable_access_log": False, "log_level": "WARNING"}


def application(
    open_catalog: Callable[[], Catalog],
    api_keys: Sequence[str] = (),
    *,
    replicas: int,
    max_replicas: int | None = None,
    cpus: int = 1,
    gpus: int = 0,
    **settings: Any,
) -> serve.Application:
    """Each replica calls `open_catalog`. The other keywords are the server's `Settings`."""
    chosen = Settings(**settings)
    shared: Mapping[str, Any] = {
        # The ingress turns away what is too much, so Ray need not, and probes find room.
        "max_ongoing_requests": 2 * chosen.max_requests + 64,
        "graceful_shutdown_timeout_s": chosen.drain_seconds,
        "graceful_shutdown_wait_loop_s": 0.2,
        "health_check_period_s": 2,
        "logging_config": _QUIET,
    }
    scaling: dict[str, Any] = {"num_replicas": replicas}
    if max_replicas is not None:
        bounds = {"min_replicas": replicas, "max_replicas": max_replicas}
        scaling = {
            "autoscaling_config": bounds | {"target_ongoing_requests": _REQUESTS_PER_REPLICA}
        }
    models = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
        request_router_config=RequestRouterConfig(
            request_router_class="tokenmill.cluster.router.PrefixRouter"  # type: ignore[arg-type]
        ),
        max_constructor_retry_count=2,
        **scaling,
        **shared,
    )
    ingress = serve.deployment(
        serve.ingress()(Ingress), ray_actor_options={"num_cpus": 0}, **shared
    )
    app: serve.Application = ingress.bind(models.bind(open_catalog, settings), api_keys, settings)
    return app
