import pytest

from stormsail.testing import AnomalyError, explore
from tests.testing.explorer.planted_faults import FAULTS
from tests.testing.explorer.planted_races import RACES

planted = pytest.mark.parametrize(
    ("bug", "kind", "advice", "faults"),
    [
        pytest.param(*case, faults, id=case[0].__name__)
        for faults, cases in enumerate([RACES, FAULTS])
        for case in cases
    ],
)


@planted
async def test_a_planted_bug_is_found_named_and_replayed(bug, kind, advice, faults):
    with pytest.raises(AnomalyError) as found:
        await explore(bug(fixed=False), faults=faults)
    assert found.value.kind == kind
    assert found.value.countermeasure.startswith(advice)
    with pytest.raises(AnomalyError) as replayed:
        await explore(bug(fixed=False), faults=faults, replay=found.value.replay)
    assert str(replayed.value) == str(found.value)


@planted
async def test_its_fixed_twin_passes_a_complete_search(bug, kind, advice, faults):
    report = await explore(bug(fixed=True), faults=faults * 2)
    assert report.complete
    assert report.schedules > 1


@pytest.mark.parametrize("bug", [case[0] for case in FAULTS])
async def test_without_faults_no_step_is_made_to_fail(bug):
    assert (await explore(bug(fixed=False))).complete
