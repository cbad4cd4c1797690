"""What one request leaves for a server's log, and a policy for one request."""

import json
import logging
import threading

import numpy as np
import pytest
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

import holdover
from conftest import EAGER, EVERYTHING, cached, render, same, study_of
from holdover import Config, FixedMask
from holdover.steps.estimate import POINTS, Estimator
from holdover.study.fit.estimator import FEWEST, fit_estimator


def test_a_clean_request_carries_no_notes_of_earlier_ones(sd, caplog):
    pipe, call = sd
    plan = study_of(pipe, call).fit(3)
    with holdover.attach(pipe, Config(steps=plan)) as cache, caplog.at_level(logging.INFO, "holdover.calls"):
        assert cache.last_call is None
        with pytest.warns(UserWarning, match="adds noise"):
            render(pipe, call, eta=1.0)
        declined = cache.last_call
        render(pipe, call)
    clean = cache.last_call
    assert "adds noise" in declined.fallback and (declined.plans, declined.steps_skipped) == ([], 0)
    assert (clean.fallback, clean.notes, clean.error, clean.estimated_psnr) == (None, [], None, None)
    assert (clean.plans, clean.steps_computed, clean.denoiser_calls) == ([f"{plan.checksum[:8]}#0"], 3, 3)
    assert clean.seconds > 0 and "In an earlier call" in repr(cache.report())
    assert [json.loads(line) for line in caplog.messages] == [declined.to_dict(), clean.to_dict()]
    assert call["prompt"] not in caplog.text
    assert json.loads(json.dumps(cache.report().to_dict()))["last_call"] == clean.to_dict()


def test_a_failed_call_has_a_record_and_a_refused_one_has_none(sd):
    pipe, call = sd
    with holdover.attach(pipe, Config(steps=FixedMask(mask="RS"), on_mismatch="error")) as cache:
        with pytest.raises(holdover.Mismatch):
            render(pipe, call)
        assert cache.last_call.error == "Mismatch"
        with pytest.raises(TypeError, match="multiple values"):
            pipe("a", prompt="a")
        assert cache.last_call is None


def test_a_policy_for_one_request_keeps_the_exact_caches(wan):
    pipe, call = wan
    tuned = study_of(pipe, call).tune(steps=3).config
    expected = [render(pipe, call), cached(pipe, call, tuned)[0], cached(pipe, call, EAGER)[0]]
    with holdover.attach(pipe, EVERYTHING.replace(steps=EAGER)) as cache:
        with cache.using(None):
            outputs = [render(pipe, call)]
            misses = [each.misses for each in cache.report().caches.values()]
            with cache.using(tuned):
                outputs.append(render(pipe, call))
        outputs.append(render(pipe, call))
        assert [each.misses for each in cache.report().caches.values()] == misses
        with pytest.raises(TypeError, match="step policy"), cache.using("fast"):
            pass
    assert all(map(same, outputs, expected))
    with pytest.raises(RuntimeError, match="detached"), cache.using(None):
        pass


def test_each_thread_has_its_own_policy_and_record(ddim):
    together = threading.Barrier(3, timeout=60)
    masks = {}

    def serve(mask):
        with cache.using(FixedMask(mask=mask)):
            together.wait()
            render(*ddim)
            together.wait()
        masks[mask] = cache.last_call.masks

    wanted = ["RSSSSSSS", "RRSSRSSR", "RSRSRSRS"]
    with holdover.attach(ddim[0]) as cache:
        threads = [threading.Thread(target=serve, args=[mask]) for mask in wanted]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(60)
    assert masks == {mask: [mask] for mask in wanted}


@pytest.fixture
def estimating(wan):
    """A trial, and its config with an estimator that was not fitted."""
    trial = study_of(*wan).tune(steps=4)
    estimator = Estimator(weights=range(POINTS), offset=90, correlation=1)
    config = trial.config.replace(tuned=trial.config.tuned.model_copy(update={"estimator": estimator}))
    return trial, Config.from_json(config.to_json())


def test_an_estimate_comes_from_the_features_that_the_study_saw(wan, estimating):
    trial, config = estimating
    (features,) = trial.results[0].record.features
    assert trial.estimator is None  # from one sample
    record = cached(*wan, config, seed=1)[1].last_call
    assert record.estimated_psnr == [pytest.approx(90 + np.dot(features, range(POINTS)), abs=0.051)]
    with pytest.warns(UserWarning, match="unmeasured"):
        assert cached(*wan, config, guidance_scale=6.0)[1].last_call.estimated_psnr is None


def test_an_estimate_costs_no_denoiser_call_and_no_wait(wan, estimating):
    class Reads(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += any(word in str(function) for word in ("local_scalar", "equal", "_to_copy.default cpu"))
            return function(*args, **(kwargs or {}))

    trial, config = estimating
    costs = []
    for each in (trial.config, config):
        with Reads() as reads:
            record = cached(*wan, each)[1].last_call
        costs.append((reads.count, record.denoiser_calls))
        assert "estimated_psnr" not in vars(record)
    assert costs[0] == costs[1]


@pytest.mark.parametrize(("noise", "count", "given"), [(0.3, FEWEST, 40), (0.3, FEWEST - 1, 0), (3.0, 40, 0)])
def test_an_estimator_is_given_only_where_it_ranks_new_samples(noise, count, given):
    found = []
    for seed in range(40):
        chance = np.random.default_rng(seed)
        features = chance.normal(size=(count + 200, 1)) + 0.3 * chance.normal(size=(count + 200, POINTS))
        scores = 35 - features.mean(1) + noise * chance.normal(size=count + 200)
        if estimator := fit_estimator(features[:count], scores[:count]):
            found.append(stats.spearmanr(features[count:] @ estimator.weights, scores[count:]).statistic)
    assert len(found) == given and min(found, default=1) > 0.6
