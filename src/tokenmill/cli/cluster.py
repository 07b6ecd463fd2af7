"""`tokenmill cluster`: replicas of the server behind one address, on Ray Serve."""

import logging
import os
import signal
import sys
import threading
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from tokenmill.cli import serve as server
from tokenmill.cli.flags import Parser, integer
from tokenmill.errors import TokenmillError

if TYPE_CHECKING:
    from tokenmill.server import Catalog

SUMMARY = "Serve from several processes or machines behind one address, on Ray Serve."

_NAME = "tokenmill"
_REPLICAS = 2
_SECRETS = ("api_key", "operator_key", "key_files")  # Only the ingress needs them.


def add_arguments(parser: Parser) -> None:
    server.add_arguments(parser)
    # Here it counts Ray's replicas. It is not the option of `load`, and lacks that one's limit.
    replicas = parser.flags["--replicas"]
    replicas.type = integer(1)
    replicas.help = f"How many, each with --threads cores or a GPU. Default: {_REPLICAS}."
    parser.flag(
        "--max-replicas",
        "Let Ray add replicas under load, up to this many.",
        type=integer(1),
        metavar="N",
    )
    parser.flag(
        "--ray-address",
        "A running Ray cluster to join, or auto. By default a local one is started.",
        metavar="ADDRESS",
    )


def execute(args: Namespace) -> None:
    if find_spec("ray") is None:
        raise TokenmillError(
            "a cluster needs Ray, of the cluster extra: "
            "pip install '.[cluster]' in tokenmill's checkout"
        )
    server.prepare(args)
    from tokenmill.devices.cuda import card
    from tokenmill.server import ServerSettings, bind
    from tokenmill.server.transport.listener import announce, is_unix_socket

    keys, settings = server.keys_of(args), server.settings_of(args)
    replicas = args.replicas or _REPLICAS
    most = args.max_replicas or replicas
    if most < replicas:
        raise TokenmillError(f"--max-replicas is less than the {replicas} of --replicas")
    if args.device.startswith(("cuda:", "vulkan")) or args.tensor_split:
        raise TokenmillError("Ray chooses each replica's card: use --device cuda")
    if args.device == "auto":  # It might take a GPU that Ray has not given to the replica.
        args.device = "cpu"
    if is_unix_socket(args.host):
        raise TokenmillError("Ray's proxy cannot listen on a Unix socket: use `tokenmill serve`")
    if args.allow_pull or args.allow_delete:
        raise TokenmillError("--allow-pull and --allow-delete need `tokenmill serve`")
    if args.slot_save_path is not None:
        raise TokenmillError("--slot-save-path needs `tokenmill serve`: replicas share no slots")
    if args.ray_address is None:
        if getattr(args, "numa", None):
            raise TokenmillError("--numa would pin every replica to the same cores: use `serve`")
        if args.device == "cuda":
            card.find(args.device)
        # If the port is taken, Ray would only say that its proxy died.
        claimed = bind(args.host, args.port)
        # With --port 0, keep the socket bound. Ray opens dozens of free ports before its proxy
        # binds, and could take this one. Linux lets the proxy bind beside a socket that does not
        # listen.
        keep = args.port == 0 and sys.platform == "linux"
        args.port = claimed.getsockname()[1]
        if not keep:
            claimed.close()
    elif args.port == 0:
        raise TokenmillError("--port 0 cannot find a free port on another machine")

    _connect(args, most)
    import ray
    from ray import serve

    from tokenmill.cluster import proxy
    from tokenmill.cluster.deployment import application

    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        chosen = {name for name in ("host", "port") if _was_chosen(args, name)}
        address = proxy.start(
            args.host, args.port, ServerSettings(**settings), chosen, keys.required
        )
        stack.callback(serve.delete, _NAME)  # It lets open requests finish.
        app = application(
            partial(_open_replica, _for_replicas(args)),
            keys,
            replicas=replicas,
            max_replicas=args.max_replicas,
            cpus=args.threads,
            gpus=int(args.device == "cuda"),
            **settings,
        )
        try:
            serve.run(app, name=_NAME)
        except RuntimeError:
            raise TokenmillError("the replicas did not start: the log above says why") from None
        stopping = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stopping.set())
        settings["certificate"] = address.certificate
        announce(address.host, address.port, keys, ServerSettings(**settings))
        stopping.wait()


def _connect(args: Namespace, most: int) -> None:
    """Joins or starts Ray, and shares its cores and memory among the `most` replicas."""
    options: dict[str, Any] = {"logging_level": logging.WARNING}
    # Ray would merge the log lines of different requests.
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    if args.ray_address is None:
        from tokenmill.cli.served_models import SHARE_OF_MEMORY, check_named
        from tokenmill.cluster import local
        from tokenmill.runtime.host import usable_cores, usable_memory

        # Download once, and fail with one plain error instead of one for each replica.
        check_named(args)
        args.threads = args.threads or max(1, usable_cores() // most)
        if args.device != "cuda":
            args.memory = args.memory or int(SHARE_OF_MEMORY * usable_memory() / most)
        local.start(most * args.threads, **options)
    import ray

    if args.ray_address is not None:
        try:
            ray.init(args.ray_address, **options)
        except ConnectionError as error:
            raise TokenmillError(f"cannot reach Ray at {args.ray_address}: {error}") from None
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        cores = [node["Resources"].get("CPU", 0) for node in nodes if node["Alive"]]
        args.threads = args.threads or max(1, int(min(sum(cores) // most, max(cores))))
    elif args.device == "cuda" and (cards := ray.cluster_resources().get("GPU", 0)) < most:
        raise TokenmillError(f"each of {most} replicas needs a GPU, and {cards:.0f} were found")


def _was_chosen(args: Namespace, name: str) -> bool:
    """Whether the command line or a variable has set a flag."""
    server.add_arguments(parser := Parser())
    return name in args.given or getattr(args, name) != parser.get_default(name)


def _for_replicas(args: Namespace) -> Namespace:
    own = {"replicas": None, "device": "cpu" if args.device == "auto" else args.device}
    own |= dict.fromkeys(_SECRETS)
    return Namespace(**vars(args) | own | {"given": args.given | own})


def _open_replica(args: Namespace) -> "Catalog":
    from tokenmill.cli.served_models import make_catalog

    logging.basicConfig(format="%(message)s")
    server.prepare(args)
    (catalog := make_catalog(args)).start()
    return catalog
