"""Random shapes, options and numbers of multiprocessors, against float64. ``--seeds`` chooses the cases."""

import dataclasses

import pytest
from h100.gpus import needs_simulator
from simulated.head_cases import HeadCase
from simulated.router_cases import RouterCase

from jaxloss.ops.mosaic import COMPILES_FOR_AMPERE
from tools.ptxsim import A100, B200, L4, RTX_5090

pytestmark = [needs_simulator, pytest.mark.slow]


def test_head(seed):
    print(case := HeadCase.draw(seed))
    case.check()


def test_router(seed):
    print(case := RouterCase.draw(seed))
    case.check()


def test_router_by_name_on_other_gpus(seed):
    gpus = [B200, RTX_5090, *[A100, L4] * COMPILES_FOR_AMPERE]
    print(gpu := gpus[seed % len(gpus)], case := RouterCase.draw(seed + 2**20))
    dataclasses.replace(case, implementation="pallas").check(gpu)
