import queue
import threading

import pytest

from holdover import LayerLoad, LoadError


@pytest.fixture
def gated():
    """A load of three layers whose second waits for a gate."""
    gate = threading.Event()
    yield LayerLoad(lambda layer: (layer == 1 and gate.wait(60), layer)[1], 3), gate
    gate.set()


def test_a_layer_is_usable_while_later_ones_load(gated):
    load, gate = gated
    assert load.wait(0) == 0
    with pytest.raises(TimeoutError, match="layer 1"):
        load.wait_all(timeout=0.01)
    gate.set()
    assert load.wait_all() == [0, 1, 2]
    assert all(t.started <= t.loaded <= t.received for t in load.times) and 0 <= load.hidden <= 1


@pytest.mark.parametrize("layer", [-1, 3])
def test_bad_layer_numbers_are_errors(gated, layer):
    with pytest.raises(IndexError):
        gated[0].wait(layer)
    with pytest.raises(IndexError):
        gated[0].when_done(print, layer)


def test_a_failed_load_is_never_done():
    load, heard = LayerLoad(lambda layer: 1 / (layer - 1), 3), queue.Queue()
    load.when_done(heard.put)
    with pytest.raises(LoadError, match="layer 1 failed"):
        load.wait_all()
    assert isinstance(heard.get(timeout=60), LoadError) and load.times[1].loaded is None


def test_a_cancelled_load_is_never_done(gated):
    load, heard = gated[0], queue.Queue()
    load.when_done(heard.put)
    load.cancel()
    with pytest.raises(LoadError, match="cancelled"):
        load.wait(2)
    assert isinstance(heard.get(timeout=60), LoadError)


def test_callbacks_may_use_the_load_and_their_errors_are_kept(gated):
    (load, gate), heard = gated, queue.Queue()
    load.when_done(lambda error: 1 / 0, layer=1)
    load.when_done(lambda error: heard.put((error, load.wait_all())))
    gate.set()
    assert heard.get(timeout=60) == (None, [0, 1, 2])
    assert isinstance(load.callback_errors[0], ZeroDivisionError)
    load.when_done(heard.put)
    assert heard.get_nowait() is None
