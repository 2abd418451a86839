"""Libraries that show their inner tensors while they run."""

import threading

import numpy as np
import pytest

import tvmprec
from tests.support import graphs
from tests.support.architectures import Net
from tvmprec.calibration.host import EXACT, probing
from tvmprec.calibration.references import References
from tvmprec.pipeline.building import build_probe
from tvmprec.pipeline.reading import read_layers
from tvmprec.runtime.info import read_info
from tvmprec.support.progress import Progress


def chain(depth, *outputs):
    """Every axis of its tensors is as long as the others, so a shape cannot tell the layout."""
    net, y = Net(x=(1, 8, 8, 8)), "x"
    for at in range(depth):
        y = net.op("Relu", net.conv(y, 8, 1), name=f"r{at}")
    return net.model(y, *outputs)


def test_a_deeper_probe_takes_no_more_memory_and_transposes_nothing(tmp_path):
    def built(depth):
        model, folder = read_layers(chain(depth), Progress()), tmp_path / str(depth)
        folder.mkdir()
        names = [x.name for x in model.layers.observed()]
        path, (shown,) = build_probe(model, EXACT, names, folder)
        assert sorted(x.name for x in shown) == sorted(names)
        return read_info(path)

    shallow, deep = built(3), built(9)
    assert deep.arena_bytes == shallow.arena_bytes
    assert not any("+" in layer.kernel for layer in deep.layers[1:-1])


def test_statistics_follow_the_channels_in_any_layout():
    samples = graphs.random_samples(chain(3))
    seen = tvmprec.calibrate(chain(3), samples).tensors["r1"]
    values, rest = graphs.reference(chain(3, "r1"), samples)[1], (0, 1, 3, 4)
    want = [values.min(rest), values.max(rest), values.sum(rest)]
    np.testing.assert_allclose(seen.channels, want, rtol=1e-4, atol=1e-5)
    assert seen.counts.sum() == values.size


def test_a_run_that_is_abandoned_ends_and_the_next_one_is_right():
    model, (sample,) = chain(3, "r1"), graphs.random_samples(chain(3), 1)
    last, inner = (x[0] for x in graphs.reference(model, [sample]))
    threads = threading.active_count()
    with probing(read_layers(chain(3), Progress()), ["x", "r1"]) as probe:
        with pytest.raises(KeyboardInterrupt), probe.running(sample) as run:
            next(iter(run))
            raise KeyboardInterrupt
        with probe.running(sample) as run:
            shown = {name: x.copy() for name, x in run}
            np.testing.assert_allclose(run.outputs()["r2"], last, atol=1e-5)
    np.testing.assert_allclose(shown["r1"], inner, atol=1e-5)
    assert threading.active_count() == threads


def test_references_come_from_all_over_a_stream_and_from_every_shape():
    references, reused = References(16), np.zeros(2)
    for number in range(1000):
        reused[:] = number
        references.offer({"x": reused[:1] if number == 777 else reused})
    numbers = [int(x.sample["x"][0]) for x in references.spread()]
    assert len(numbers) == 16 and 777 in numbers
    assert np.diff([*numbers, 1000]).max() < 150
    assert {number % 2 for number in numbers} == {0, 1}
