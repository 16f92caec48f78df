import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opweave.core.check import check_placement
from opweave.core.cluster import Cluster, Device, Link
from opweave.core.costs import Costs
from opweave.core.errors import InvalidPlanError, OpweaveError
from opweave.core.graph import Buffer, Graph, Op
from opweave.core.plan import Plan
from opweave.core.schedule import PIPELINE_SCHEDULES, Action, Allocation, Schedule
from opweave.planners.pipeline import auto
from opweave.planners.pipeline.layers import assign_layers
from opweave.planners.pipeline.planner import evaluate, plan_and_evaluate, plan_pipeline
from opweave.planners.pipeline.problem import Layer, PipelineProblem


@pytest.fixture(autouse=True)
def short_search(monkeypatch):
    monkeypatch.setattr(auto, "_LEAST_WORK", 40_000)


def uniform(count, devices, microbatches, *link, **fields):
    layer = Layer("", **{"forward_s": 1, "input_grad_s": 1, "weight_grad_s": 1} | fields)
    return PipelineProblem((layer,) * count, devices, microbatches, Link(*link))


def replay(problem, schedule, steps=1):
    """Runs steps with no barrier, over links that are not shared. Returns each step's (starts, ends), and the peaks."""
    firsts, devices = schedule.allocation.first_layers, schedule.allocation.devices
    parts = [problem.layers[low:high] for low, high in zip(firsts, [*firsts[1:], None], strict=True)]
    assert all(parts)
    assert sum(parts, ()) == problem.layers
    assert set(devices) == set(range(problem.devices))

    def total(stage, field):
        return sum(getattr(layer, field) for layer in parts[stage])

    def arrival(done, kind, stage, microbatch, reader):
        crossing = parts[min(stage, reader)][-1].output_bytes
        delay_s = problem.link.transfer_s(crossing) * (devices[stage] != devices[reader])
        return done.get((kind, stage, microbatch), math.inf) + delay_s

    held = [sum(total(s, "resident_bytes") for s, on in enumerate(devices) if on == d) for d in range(problem.devices)]
    free, peaks, history = [0.0] * problem.devices, list(held), []
    for _ in range(steps):
        done, starts, queues = {}, {}, [list(own) for own in schedule.actions]
        while any(queues):
            before = len(done)
            for device, queue in enumerate(queues):
                if not queue:
                    continue
                kind, stage, microbatch = queue[0]
                needs = {"F": [("F", stage - 1)], "W": [("I", stage)]}.get(kind, [("F", stage), ("I", stage + 1)])
                times = [arrival(done, *need, microbatch, stage) for need in needs if 0 <= need[1] < len(parts)]
                if (start := max([free[device], *times])) == math.inf:
                    continue
                assert devices[stage] == device
                starts.setdefault(device, start)
                fields = {"F": "forward_s", "I": "input_grad_s", "W": "weight_grad_s"}
                kinds = "IW" if kind == "B" else kind
                free[device] = start + problem.action_s + sum(total(stage, fields[each]) for each in kinds)
                saved, for_weight = total(stage, "saved_bytes"), total(stage, "saved_for_weight_bytes")
                for each in kinds:
                    assert (each, stage, microbatch) not in done
                    assert not microbatch or (each, stage, microbatch - 1) in done
                    done[each, stage, microbatch] = free[device]
                    held[device] += {"F": saved, "I": for_weight - saved, "W": -for_weight}[each]
                    peaks[device] = max(peaks[device], held[device])
                queue.pop(0)
            assert len(done) > before, "deadlock"
        assert len(done) == 3 * len(parts) * problem.microbatches
        history.append(([starts[device] for device in range(problem.devices)], list(free)))
    return history, peaks


@st.composite
def problems(draw, bandwidths=(math.inf,)):
    seconds, size = st.sampled_from([0, 0.3, 1, 1, 2.5, 7]), st.integers(0, 9)
    layers = draw(st.lists(st.builds(Layer, st.just(""), *[seconds] * 3, *[size] * 4), min_size=1, max_size=9))
    return PipelineProblem(
        tuple(layers),
        draw(st.integers(1, min(len(layers), 4))),
        draw(st.integers(1, 7)),
        Link(draw(st.sampled_from(bandwidths)), draw(st.sampled_from([0, 0.1, 2]))),
        draw(st.just(math.inf) | st.integers(10, 120)),
        draw(st.sampled_from([0, 0.2])),
    )


def those_that_fit(problem):
    results = {}
    for name in PIPELINE_SCHEDULES:
        try:
            results[name] = plan_and_evaluate(problem, name)
        except OpweaveError as error:
            assert "on device" in str(error)
            assert "Raise the limit" in str(error)
    return results


@pytest.mark.parametrize(
    ("sizes", "makespans"),
    [((8, 2, 1), [23, 19, 16]), ((8, 4, 2), [29, 22, 18]), ((8, 4, 4), [41, 34, 27]), ((16, 4, 4), [83, 68, 51])],
)
@pytest.mark.parametrize("unit_s", [1, 0.001])
def test_the_unit_time_table(sizes, makespans, unit_s):
    layers = tuple(Layer("", unit_s, unit_s * (number > 0), unit_s) for number in range(sizes[0]))
    results = those_that_fit(PipelineProblem(layers, *sizes[1:]))
    assert [results[name].makespan_s / unit_s for name in ("gpipe", "fast-forward", "modulo")] == pytest.approx(
        makespans
    )
    assert results["auto"].step_s <= results["modulo"].step_s * (1 + 1e-9)


@settings(max_examples=120)
@given(problems())
def test_every_schedule_agrees_with_a_replay(problem):
    for result in those_that_fit(problem).values():
        [(starts, ends)], peaks = replay(problem, result.schedule)
        assert result.peak_bytes == peaks
        assert max(peaks) <= problem.memory_limit_bytes
        assert result.makespan_s == pytest.approx(max(ends))
        assert result.spans_s == pytest.approx([end - start for start, end in zip(starts, ends, strict=True)])


@given(problems(bandwidths=(math.inf, 1, 10)))
def test_auto_is_never_worse_than_a_named_schedule_and_repeats(problem):
    if results := those_that_fit(problem):
        assert results["auto"].span_s <= min(result.span_s for result in results.values()) * (1 + 1e-8)
        assert plan_pipeline(problem, "auto") == results["auto"].schedule


@settings(max_examples=25)
@given(problems())
def test_the_period_is_what_repeated_steps_come_to(problem):
    for result in those_that_fit(problem).values():
        history, _ = replay(problem, result.schedule, steps=24)  # A pattern among 4 devices repeats within 12 steps.
        assert result.step_s == pytest.approx((max(history[-1][1]) - max(history[-13][1])) / 12)


@pytest.mark.parametrize(("devices", "microbatches"), [(1, 3), (4, 2), (4, 9)])
def test_gpipe_has_its_closed_form(devices, microbatches):
    result = plan_and_evaluate(uniform(devices, devices, microbatches, math.inf, 0.25), "gpipe")
    assert result.step_s == result.makespan_s == 3 * (microbatches + devices - 1) + 0.5 * (devices - 1)
    assert result.bubble == pytest.approx(1 - 3 * microbatches / result.step_s)


def test_steps_overlap_so_the_period_is_below_the_makespan():
    """device 0   F . . I W
    device 1   . F I W W W W W    In the next step its input is already there.
    """
    problem = PipelineProblem((Layer("a", 1, 1, 1), Layer("b", 1, 1, 5)), 2, 1)
    result = plan_and_evaluate(problem, "fast-forward")
    assert (result.makespan_s, result.step_s) == (8, 7)


def test_auto_has_no_bubble_with_room_for_twice_the_devices():
    problem = replace(uniform(4, 4, 8, saved_bytes=1), memory_limit_bytes=8)
    assert plan_and_evaluate(problem, "auto").bubble == 0


def test_cuts_follow_cost_bytes_and_memory():
    def cut(layers, **fields):
        return plan_pipeline(PipelineProblem(tuple(layers), 2, 2, **fields), "gpipe").allocation.first_layers[1]

    even = [Layer("", 1, 1, 1, output_bytes=100)] * 6
    assert cut(even, link=Link(1)) == 3
    assert cut([Layer("", 5, 5, 5), *even[1:]]) == 1
    assert cut([*even[:3], Layer("", 1, 1, 1, output_bytes=1), *even[4:]], link=Link(1)) == 4
    assert cut([replace(layer, resident_bytes=4) for layer in even[:3]] + even[3:], memory_limit_bytes=8) == 2


@pytest.mark.parametrize(("latency_s", "stages"), [(0, 16), (0.5, 16), (1, 8), (2, 4), (100, 2)])
def test_modulos_groups_grow_with_the_link(latency_s, stages):
    allocation = plan_pipeline(uniform(16, 2, 2, math.inf, latency_s), "modulo").allocation
    assert allocation == Allocation(tuple(range(0, 16, 16 // stages)), (0, 1) * (stages // 2))


@pytest.mark.parametrize("name", PIPELINE_SCHEDULES)
def test_an_allocation_is_kept_for_another_count(name):
    allocation, problem = Allocation((0, 1, 2, 5), (0, 1, 1, 0)), uniform(6, 2, 3)
    schedule = plan_pipeline(problem, name, allocation)
    assert schedule.allocation == allocation
    replay(problem, schedule)


def test_a_long_model_is_cut_evenly():
    assert plan_pipeline(uniform(3000, 4, 2), "1f1b").allocation.first_layers == (0, 750, 1500, 2250)


def test_what_cannot_be_planned_is_explained():
    tight = replace(uniform(4, 2, 4, saved_bytes=100), memory_limit_bytes=200)
    assert plan_and_evaluate(tight, "auto").peak_bytes == [200, 200]
    with pytest.raises(OpweaveError, match=r"gpipe schedule needs 800 B on device 0, but the limit is 200 B.*use auto"):
        plan_pipeline(tight, "gpipe")
    with pytest.raises(OpweaveError, match=r"needs 200 B on device 0, but the limit is 199 B.*more devices"):
        plan_pipeline(replace(tight, memory_limit_bytes=199), "auto")
    with pytest.raises(OpweaveError, match="5 devices but only 4 layers"):
        plan_pipeline(replace(tight, devices=5), "auto")
    with pytest.raises(OpweaveError, match="does not spread 4 layers over 2 devices"):
        plan_pipeline(tight, "auto", Allocation((0, 2), (0, 0)))


@pytest.mark.parametrize(
    ("kinds", "message"), [("FI", "leaves out"), ("FBW", "repeats"), ("FWI", "deadlock"), ("BF", "0B0 for 0F0")]
)
def test_a_broken_schedule_is_refused(kinds, message):
    schedule = Schedule(Allocation((0,), (0,)), (tuple(Action(kind, 0, 0) for kind in kinds),), "broken")
    with pytest.raises(InvalidPlanError, match=message):
        evaluate(uniform(1, 1, 1), schedule)


def test_the_checker_counts_buffers_by_device_along_the_order():
    """On device 0, a --> b and c --> d each hold 6 bytes. On device 1, e holds 10."""
    ops = Op("a", memory_bytes=4), Op("b", inputs=(0,)), Op("c"), Op("d", inputs=(2,)), Op("e")
    graph, costs = (
        Graph(ops, (Buffer(6, 0, (1,)), Buffer(6, 2, (3,)), Buffer(10, 4, kept=True))),
        Costs(seconds=(1,) * 5),
    )
    cluster, lanes = Cluster(tuple(Device(f"d{n}", n, memory_bytes=10) for n in range(2))), ((0,),) * 4 + ((1,),)
    check_placement(graph, costs, Plan((4, 0, 1, 2, 3), lanes, "apart"), cluster)
    with pytest.raises(InvalidPlanError, match="needs 16 B on d0"):
        check_placement(graph, costs, Plan((4, 0, 2, 1, 3), lanes, "together"), cluster)


def test_without_layer_names_a_gradient_goes_with_the_forward_that_it_reads():
    """a --> b --> db --> da, and a --> da."""
    ops = Op("a"), Op("b", inputs=(0,)), Op("db", "", "input_grad", (1,)), Op("da", "", "weight_grad", (0, 2))
    assert assign_layers(Graph(ops)) == (["a", "b"], [0, 1, 1, 0])
