"""Whole models of every kind."""

from tests.devices.gpu_families import *  # noqa: F403
from tests.devices.gpu_models import *  # noqa: F403
