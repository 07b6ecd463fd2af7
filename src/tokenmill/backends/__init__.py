"""The op protocol, and the back ends that implement it."""

from tokenmill.backends.batch import Runner
from tokenmill.backends.encoder import Encoder, EncoderNetwork
from tokenmill.backends.ops import Network
from tokenmill.backends.options import Options

__all__ = ["Options", "start", "start_encoder"]


def start(network: Network, options: Options) -> Runner:
    """Make a model ready to run on the device that the options name."""
    if options.device == "reference":
        from tokenmill.backends.reference import ReferenceRunner

        return ReferenceRunner(network, options)
    if options.on_card:
        from tokenmill.backends.cuda.runner import CudaRunner

        return CudaRunner(network, options)
    from tokenmill.backends.cpu.runner import CpuRunner

    return CpuRunner(network, options)


def start_encoder(network: EncoderNetwork, options: Options) -> Encoder:
    """As `start`. The options for the context and the cache do not apply."""
    if options.device == "reference":
        from tokenmill.backends.reference import ReferenceEncoder

        return ReferenceEncoder(network, options)
    if options.on_card:
        from tokenmill.backends.cuda.encoder import CudaEncoder

        return CudaEncoder(network, options)
    from tokenmill.backends.cpu.encoder import CpuEncoder

    return CpuEncoder(network, options)
