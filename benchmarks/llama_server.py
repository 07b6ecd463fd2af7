"""Start llama.cpp's server as the speed peer.

Usage: python llama_server.py MODEL.gguf PORT [FLAGS]
It runs in the environment that prepare.py builds for xllamacpp, llama-server as a Python package.
"""

import argparse
import os
import signal
import time

import xllamacpp

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("port", type=int)
    parser.add_argument("--slots", type=int, default=8)
    parser.add_argument("--context", type=int, default=2560, help="of each slot")
    for flag in ("--unified-cache", "--no-flash", "--q8-cache", "--ngram", "--no-repack"):
        parser.add_argument(flag, action="store_true")
    args = parser.parse_args()

    params = xllamacpp.CommonParams()
    params.model.path = args.model
    params.hostnames, params.port = ["127.0.0.1"], args.port
    params.n_parallel, params.n_ctx = args.slots, args.context * args.slots
    params.kv_unified = args.unified_cache
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = len(os.sched_getaffinity(0))
    params.no_extra_bufts = args.no_repack
    params.verbosity = 1
    if args.no_flash:
        params.flash_attn_type = xllamacpp.llama_flash_attn_type.LLAMA_FLASH_ATTN_TYPE_DISABLED
    if args.q8_cache:
        params.cache_type_k = params.cache_type_v = xllamacpp.ggml_type.GGML_TYPE_Q8_0
    if args.ngram:
        kinds = xllamacpp.common_speculative_type
        params.speculative.types = [kinds.COMMON_SPECULATIVE_TYPE_NGRAM_SIMPLE]
    started = time.perf_counter()
    server = xllamacpp.Server(params)
    print(f"loaded in {time.perf_counter() - started:.4f} s", flush=True)
    print(server.listening_address, xllamacpp.get_system_info(), flush=True)
    signal.pause()
