"""The process in which `tokenmill devices` lists an interface's GPUs, or checks one GPU."""

import json
import sys
from typing import Any

from tokenmill.cli.devices import ANSWER, trial
from tokenmill.devices import gpus
from tokenmill.errors import TokenmillError


def _list(interface: str) -> list[gpus.GpuInfo]:
    # If there is none, `find` says what is missing.
    return gpus.found(interface) or [gpus.find(interface)]


def _check(name: str) -> dict[str, Any]:
    software = gpus.find(name).kind == "software"
    # Another program's use of the memory says nothing against the GPU.
    if not software and (free := gpus.free_bytes(name)) < trial.NEEDED_BYTES:
        return {
            "skipped": f"it has {free / 1e9:.1f} GB free, of {trial.NEEDED_BYTES / 1e9:.1f} needed"
        }
    return trial.run(name, trial.SMALL if software else trial.LARGE)


def main(action: str, name: str) -> None:
    answer: dict[str, Any]
    try:
        answer = {"result": _list(name) if action == "list" else _check(name)}
    except TokenmillError as error:
        answer = {"error": str(error)}
    print(f"\n{ANSWER}{json.dumps(answer)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
