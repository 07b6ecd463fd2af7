"""The op protocol, and the back ends that implement it."""

from tokenmill.backends.batch import Runner
from tokenmill.backends.ops import Network
from tokenmill.backends.options import Options

__all__ = ["Options", "start"]


def start(network: Network, options: Options) -> Runner:
    """Make a model ready to run on the device that the options name."""
    if options.device == "reference":
        from tokenmill.backends.reference import ReferenceRunner

        return ReferenceRunner(network, options)
    from tokenmill.backends.cpu.runner import CpuRunner

    return CpuRunner(network, options)
