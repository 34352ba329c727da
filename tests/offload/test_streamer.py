"""Stream ordering, with the real streamer and CUDA device over simulated streams."""

from itertools import islice, product

import pytest
import torch

from offload.bank import HostBank
from offload.cpu import CpuDevice
from offload.disk import ReadError
from offload.streamer import Staging, Streamer
from tests.support.gpu.fake_cuda import FakeCuda

ORDERS = ("compute", "copy")
BLOCKS = 7
PLACEMENTS = [(streamed, slots) for streamed in ([3], [1, 5], [0, 3, 6], [0, 2, 3, 4, 6], range(7)) for slots in (1, 2)]


def filled(label):
    """Banks differ in size, and every byte names its bank."""
    bank = HostBank(256 * (1 + label % 3))
    bank.bytes.fill_(label)
    return bank


def wrong_reads(monkeypatch, streamed, slots, pinned, **simulation):
    """Two passes, an image, a cancelled pass, a cancelled image and a last pass. Which reads saw other bytes?"""
    monkeypatch.setattr("offload.cuda.BOUNCE_BYTES", 256)
    cuda = FakeCuda(**simulation)
    device = cuda.open(monkeypatch)
    staging = Staging(device, torch.zeros(2 * 768, dtype=torch.uint8))
    text, image = {block: filled(10 + block) for block in streamed}, {block: filled(50 + block) for block in range(3)}
    for number, bank in enumerate([*text.values(), *image.values()]):
        if pinned == "all" or (pinned == "some" and number % 2):
            assert device.pin(bank)
    decoder = Streamer(staging, BLOCKS, text, slots, repeats=True), text
    tower = Streamer(staging, 3, image, 2, repeats=False), image
    matches = []
    for (streamer, banks), stop in [(decoder, None)] * 2 + [(tower, None), (decoder, 4), (tower, 1), (decoder, None)]:
        for block in islice(streamer, stop):
            if block in banks:
                pair = streamer.buffers[block], banks[block].bytes
                cuda.compute.launch(lambda pair=pair: matches.append(torch.equal(*pair)))
    device.close()
    assert len(matches) >= 3 * len(text) + 4
    assert not cuda.pinned
    return matches.count(False)


@pytest.mark.parametrize("pinned", ["all", "some", "none"])
def test_every_read_sees_its_own_block_in_either_order(monkeypatch, pinned):
    for (streamed, slots), first in product(PLACEMENTS, ORDERS):
        assert wrong_reads(monkeypatch, streamed, slots, pinned, first=first) == 0, (streamed, slots, first)


@pytest.mark.parametrize(
    ("dropped", "pinned", "exposed_by"),
    [("compute", "all", "compute"), ("copy", "all", "copy"), ("copy", "none", "copy"), ("host", "none", "compute")],
    ids=["ready", "released", "released-when-bouncing", "bounce-buffer-sent"],
)
def test_that_check_fails_when_any_one_wait_is_removed(monkeypatch, dropped, pinned, exposed_by):
    for streamed, slots in PLACEMENTS:
        assert wrong_reads(monkeypatch, streamed, slots, pinned, first=exposed_by, dropped=dropped) > 0


def test_the_next_pass_is_fetched_as_this_one_ends_and_nothing_twice(monkeypatch):
    cuda = FakeCuda()
    device = cuda.open(monkeypatch)
    banks = {block: HostBank(256) for block in (0, 2, 4, 6)}
    assert all(map(device.pin, banks.values()))
    streamer = Streamer(Staging(device, torch.zeros(512, dtype=torch.uint8)), BLOCKS, banks, 2, repeats=True)
    for passes in (1, 2, 3):
        assert list(streamer) == list(range(BLOCKS))
        assert cuda.copied_bytes == 256 * (4 * passes + 2)


class FailsOnce:
    def __init__(self, bank):
        self.bank, self.nbytes, self.failed = bank, bank.nbytes, False

    def read(self, start, into):
        if not self.failed:
            self.failed = True
            raise ReadError("unplugged")
        self.bank.read(start, into)


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_failed_read_is_raised_at_its_block_and_tried_again(monkeypatch, kind):
    device = CpuDevice() if kind == "cpu" else FakeCuda(eager=True).open(monkeypatch)
    banks = {0: filled(1), 1: FailsOnce(filled(2)), 2: filled(3)}
    streamer = Streamer(Staging(device, torch.zeros(2 * 768, dtype=torch.uint8)), 3, banks, 2, repeats=True)
    blocks = iter(streamer)
    assert next(blocks) == 0
    with pytest.raises(ReadError, match="unplugged"):
        next(blocks)
    assert [streamer.buffers[block].unique().tolist() for block in streamer] == [[1], [2], [3]]
    device.close()
