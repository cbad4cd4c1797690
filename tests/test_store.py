"""Seeded properties of keys, sizes and budgets."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

from holdover import BlockChain, Media
from holdover.exact import checksums as reading
from holdover.exact.checksums import checksums
from holdover.exact.keys import KnownTensors, Unkeyable, digest
from holdover.exact.store import STORES, CyclicStore, Store
from holdover.pipeline.values import clone, nbytes


def test_different_values_have_different_keys():
    data = torch.arange(2048.0)
    values = [
        *(
            data.view(32, 64),
            data.view(64, 32),
            data.view(torch.int32).view(32, 64),
            data.bfloat16(),
            data[0],
            data[:1],
        ),
        *(("ab", "c"), ("a", "bc"), (("a",), "bc"), {"a": 1}, {"a": "1"}, ("a", 1), 1, 1.0, True, "1", b"1", None, ()),
        *(np.zeros(4, np.uint8), np.zeros((2, 2), np.uint8), Image.new("L", (2, 2)), Image.new("L", (4, 1))),
        torch.empty(0),
    ]
    assert len(set(map(digest, values))) == len(values)
    assert [digest(clone(value)) for value in values] == list(map(digest, values))
    assert digest({"a": 1, "b": 2}) == digest({"b": 2, "a": 1})
    with pytest.raises(Unkeyable):
        digest(object())


@pytest.mark.parametrize("seed", range(30))
def test_a_checksum_sees_any_small_change(seed):
    rng, dtype = random.Random(seed), [torch.float32, torch.bfloat16][seed % 2]
    weight = torch.randn(rng.randint(2, 200), rng.randint(2, 200), generator=torch.Generator().manual_seed(seed)).to(
        dtype
    )
    flipped, swapped = weight.clone(), weight.clone()
    flipped.view(torch.uint8).view(-1)[rng.randrange(weight.nbytes)] ^= 1 << rng.randrange(8)
    ends = [int(weight.argmin()), int(weight.argmax())]
    swapped.view(-1)[ends] = weight.view(-1)[ends[::-1]]
    variants = [weight, flipped, swapped, -weight, weight.flip(0), weight.roll(1, 1), weight.view(-1)[1:]]
    for portable in (True, False):
        assert len(set(checksums(variants, portable))) == len(variants)
        assert checksums([weight.clone()], portable) == checksums([weight], portable)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.add_(1),
        lambda weight: weight.data[3].copy_(torch.ones(200)),
        lambda weight: weight.detach().numpy().fill(2),
        lambda weight: torch.mm(torch.ones(100, 1), torch.ones(1, 200), out=weight.data),
    ],
)
def test_a_sealed_weight_is_read_again_only_after_a_write(write, inference, monkeypatch):
    source = torch.randn(100, 200)
    weight = torch.nn.Parameter(reading.sealed_copy(source, source.device))
    before, summary, read = checksums([source], portable=True), reading._summary, []
    monkeypatch.setattr(reading, "_summary", lambda each: read.append(each) or summary(each))
    with torch.inference_mode(inference):
        assert torch.equal(weight, source) and checksums([weight.data], portable=True) == before and not read
        assert checksums([weight.data[1:]], portable=True) != before
        write(weight)
        assert before != checksums([weight.data], portable=True) == checksums([weight.data.clone()], portable=True)


def test_a_portable_checksum_stays_what_saved_files_hold():
    weights = [torch.arange(size, dtype=torch.float32) for size in (0, 5, 9000)]
    assert digest(checksums(weights, portable=True)).hex() == "059a4b5706120e7056b2da1b9ca484b2"


def test_a_reused_address_and_an_edit_are_not_mistaken():
    known, memory = KnownTensors(), np.zeros(8, np.float32)
    first = known.key(torch.from_numpy(memory))
    memory += 1
    second = torch.from_numpy(memory)
    assert len({first, known.key(second), known.key(second.add_(1))}) == 3


def test_sizes_are_true():
    big = torch.zeros(2**20)
    assert nbytes(big[:1]) == big.nbytes and nbytes(clone(big[:1])) == 4
    shared = {"a": big, "b": (big, [big.view(2, -1)])}
    assert nbytes(shared) == big.nbytes and nbytes(clone([big, big])) == big.nbytes
    assert nbytes([Image.new("RGB", (64, 64)), np.zeros(100, np.uint8)[:1]]) == 64 * 64 * 4 + 100
    assert Store(10).put("empty", ()) and not Store(10).put("large", big)


@pytest.mark.parametrize("eviction", STORES)
@pytest.mark.parametrize("seed", range(10))
def test_the_budget_always_holds(seed, eviction):
    rng = random.Random(seed)
    store, truth = STORES[eviction](rng.randint(0, 300)), {}
    for _ in range(500):
        key, action = rng.randrange(30), rng.random()
        if action < 0.5:
            truth[key] = rng.randint(1, 80)
            is_held = store.put(key, truth[key], truth[key])
            assert (key in store) == is_held
            assert is_held == (truth[key] <= store.budget) or (eviction != "lru" and truth[key] > store.budget / 8)
        elif action < 0.9:
            assert store.get(key) == (truth[key] if key in dict(store.items()) else None)
        else:
            store.new_cycle() if action < 0.97 else store.discard(key)
        assert store.bytes == sum(size for _, size in store.items()) <= store.budget


@pytest.mark.parametrize("eviction", ["sized", "cyclic"])
@pytest.mark.parametrize("seed", range(12))
def test_a_larger_budget_gets_every_hit_that_a_smaller_one_does(seed, eviction):
    rng = random.Random(seed)
    sizes = [rng.choice([1, 2, 3, 5, 8, 40]) for _ in range(24)]
    stores = [STORES[eviction](budget) for budget in range(sum(sizes) + 2)]
    hits = 0
    for _ in range(8):
        start = rng.choice([0, 0, 3, 10])
        for store in stores:
            store.new_cycle()
        for at in range(start, start + rng.randint(2, 14)):
            for key in (at, rng.randrange(24), max(0, at - 1))[: rng.randint(1, 3)]:
                found = [bool(store.get(key)) or (store.put(key, True, sizes[key]) and False) for store in stores]
                assert found == sorted(found)
                hits += sum(found)
    assert hits


def test_a_large_encoding_does_not_push_out_the_small_ones_beside_it():
    store = STORES["sized"](100)
    for key, size in [("pooled", 2), ("text", 99), ("pooled 2", 2), ("text 2", 90), ("text 3", 90)]:
        store.put(key, True, size)
    assert {key for key, _ in store.items()} == {"pooled", "pooled 2", "text 3"}


def cycle(store, keys):
    store.new_cycle()
    return sum(bool(store.get(key)) or (store.put(key, True, 1) and False) for key in keys)


def test_a_cycle_that_does_not_fit_still_hits():
    cyclic, lru = CyclicStore(64), Store(64)
    assert [cycle(lru, range(100)) for _ in range(3)] == [0, 0, 0]
    assert [cycle(cyclic, range(100)) for _ in range(3)] == [0, 56, 56]
    assert [cycle(cyclic, range(100, 200)) for _ in range(2)] == [0, 56]
    assert min(cycle(cyclic, [f"prompt {n}", *range(100, 200)]) for n in range(4)) >= 54


def test_a_second_branch_hits_even_where_the_cycle_does_not_fit():
    both_branches = [4 * step + module for step in range(25) for _ in range(2) for module in range(4)]
    store = CyclicStore(64)
    assert [cycle(store, both_branches) for _ in range(2)] == [100, 156]


@pytest.mark.parametrize("seed", range(10))
def test_chains_share_exactly_their_common_blocks_however_they_grow(seed):
    rng = random.Random(seed)
    size, tokens = rng.randint(1, 9), [rng.randrange(50) for _ in range(70)]
    media = [Media(b"picture", rng.randrange(60), 5)]
    whole, grown = BlockChain("model", size).extend(tokens, media), BlockChain("model", size)
    for start in range(0, 70, 7):
        grown.extend(tokens[start : start + 7], [m for m in media if start <= m.offset < start + 7])
    assert grown.keys == whole and len(set(whole)) == 70 // size

    def shared(model="model", tokens=tokens, media=media):
        return len(set(BlockChain(model, size).extend(tokens, media)) & set(whole))

    at = rng.randrange(70)
    assert shared(tokens=[*tokens[:at], 99, *tokens[at + 1 :]]) == at // size
    assert shared(media=[media[0]._replace(key=b"another")]) == media[0].offset // size
    assert shared(media=[media[0]._replace(offset=media[0].offset + 1)]) == media[0].offset // size
    assert shared(model="another") == 0


def test_keys_that_a_chain_gave_out_stay_as_they_were():
    chain = BlockChain("model", 2)
    first = chain.extend([1, 2])
    chain.keys.clear()
    assert chain.extend([3, 4])[:1] == first and len(first) == 1


def test_chains_are_the_same_in_another_process():
    code = "import holdover; print(holdover.BlockChain('m', 2).extend([1, 2, 3, 4], [holdover.Media(b'x', 1, 2)]))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == str(BlockChain("m", 2).extend([1, 2, 3, 4], [Media(b"x", 1, 2)]))
