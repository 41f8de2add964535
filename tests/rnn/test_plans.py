"""The planner's rules, on the limits of real cards."""

import dataclasses
import itertools

import pytest
from gpus import CARDS, GTX_1080, H100, RTX_3090, T4

from surefit.cuda.device import Link
from surefit.rnn.cpu_plan import cpu_plans
from surefit.rnn.gpu_plan import MOST_UNITS, gpu_plans
from surefit.rnn.recurrence import CELLS, Recurrence

WIDTHS = [*range(1, MOST_UNITS, 37), 128, 256, MOST_UNITS]


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_every_plan_stays_within_the_devices_limits(card):
    for cell, units, dropout in itertools.product(CELLS, WIDTHS, (False, True)):
        plans = gpu_plans(Recurrence(cell, units, recurrent_dropout=dropout), card)
        assert plans or card is GTX_1080, (cell, units)
        assert len({plan.layout for plan in plans}) == len(plans) <= 3  # a verdict names its plan by the layout
        for plan, group in ((plan, plan.group) for plan in plans):
            assert group.shared_bytes <= card.shared_bytes
            assert group.threads in range(32, 1025, 32)
            assert group.blocks * plan.units >= units
            assert (group.link is Link.ALONE) == (units <= 128) or card.shared_bytes <= 64 * 1024
            assert group.link is Link.ALONE or group.at_once * group.blocks <= card.multiprocessors


@pytest.mark.parametrize(("card", "link"), [(H100, Link.CLUSTER), (RTX_3090, Link.COOPERATIVE)])
def test_a_wide_layer_takes_a_cluster_where_there_are_any(card, link):
    assert {gpu_plans(Recurrence(cell, units), card)[0].group.link for cell in CELLS for units in (129, 256, 512)} == {
        link
    }


def test_blocks_that_can_not_be_kept_resident_get_no_plan():
    assert not gpu_plans(Recurrence("gru", 256), dataclasses.replace(RTX_3090, can_cooperate=False))
    assert not gpu_plans(Recurrence("lstm", 512), dataclasses.replace(RTX_3090, multiprocessors=8))


@pytest.mark.parametrize(("units", "card"), [(32, H100), (256, H100), (512, T4)])
def test_tiles_cover_the_rows_and_fit_their_groups(units, card):
    plan = gpu_plans(Recurrence("lstm", units), card)[0]
    for rows, directions in itertools.product([*range(1, 300), 10_000], (1, 2)):
        tile_rows, tiles, groups = plan.tiling(rows, directions)
        assert 0 <= tiles // directions * tile_rows - rows < tile_rows <= plan.most_rows
        assert 0 < groups <= min(tiles, plan.group.at_once)


def test_the_cpu_is_timed_on_all_threads_and_on_ever_fewer():
    assert [plan.threads for plan in cpu_plans(Recurrence("gru", 4000), 48)] == [48, 12, 3, 1]
