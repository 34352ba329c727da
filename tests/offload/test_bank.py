import psutil
import torch
from hypothesis import given
from hypothesis import strategies as st

from offload.bank import HostBank
from offload.disk import DiskBank, Extent, File


def test_a_host_bank_takes_its_own_size_and_gives_it_back():
    def used_mib():
        return psutil.Process().memory_info().rss / 2**20

    before = used_mib()
    bank = HostBank(260 << 20)
    bank.bytes.numpy()[:] = 1
    assert 255 < used_mib() - before < 270
    del bank
    assert used_mib() - before < 10


def test_any_range_of_a_disk_bank_is_gathered_from_its_files(tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(100)))
    (tmp_path / "b").write_bytes(bytes(range(100, 200)))
    a, b = File.at(tmp_path / "a"), File.at(tmp_path / "b")
    bank = DiskBank(60, [Extent(a, 70, 0, 20), Extent(b, 5, 24, 10), Extent(a, 0, 40, 20)])
    whole = [*range(70, 90), *[255] * 4, *range(105, 115), *[255] * 6, *range(20)]

    @given(st.integers(0, 59), st.integers(1, 60))
    def check(start, length):
        into = torch.full((min(length, 60 - start),), 255, dtype=torch.uint8)
        bank.read(start, into)
        assert into.tolist() == whole[start : start + length]

    check()
