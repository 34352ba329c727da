"""The key-value cache, allocated once.

A layer keeps its keys and values in one of three ways: all of them exactly (`FullLayer`), the newest in a ring
(`SlidingLayer`), or the first and the newest exactly and the rest quantized, a tile to a record (`PackedLayer`).
Quantizing a tile is called sealing it. Exact rows are always [2 (keys, values), kv heads, positions, size].

Callers give positions, so taking tokens back is only a matter of where they write next, provided that the rings still
hold what that position needs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from glimmer_local.model.attention import (
    Attention,
    flatten_heads,
    group_heads,
    mask_bytes,
    merge_parts,
    queries_bytes,
    run_bytes,
    run_keys,
)
from glimmer_local.model.config import DrafterConfig, Layer, TextConfig
from glimmer_local.model.layers import FLOAT32_BYTES, ceil_div
from quantized.kernels.fused import Keys, Launch
from quantized.kvarn import TILE, Codec, hadamard

SINK = 128  # A packed layer reads this many of the first tokens exactly,
TAIL = 1024  # and this many of the newest.
SLACK = 128  # A ring keeps this many rows more than a query reads, so that as many tokens can be taken back.

# These two are allowances, which the tests hold against a count of live tensors.
SEALING_COPIES = 7  # float32 tensors the size of the keys being sealed: keys, values and the codec's intermediates
EXPANDING_BYTES_PER_VALUE = 2  # the codes that are unpacked from a record on their way to floats


def _tiles_read(positions: int) -> int:
    """How many tiles the queries at the first `positions` positions read from records."""
    return max(0, ceil_div(positions - TAIL - SINK, TILE))


def due_tiles(start: int, stop: int) -> range:
    """The tiles that the queries at these positions are the first to read."""
    return range(_tiles_read(start), _tiles_read(stop))


class FullLayer:
    """It has a row for every position. A layer with a window is one too, if a ring would be no smaller."""

    def __init__(self, rows: Tensor, attention: Attention, window: int | None) -> None:
        self._rows = rows
        self._attention = attention
        self._window = window
        self.keys = Keys(rows, window or rows.shape[2])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        """Store k and v [rows, kv heads, size] at positions `start` on, and attend up to each of them."""
        stop = start + len(q)
        keys, values = self._rows[:, :, :stop]
        keys[:, start:] = k.transpose(0, 1)
        values[:, start:] = v.transpose(0, 1)
        q = group_heads(q, k.shape[1])
        if self._window:
            first_seen = max(0, start - self._window + 1)
            part = self._attention.windowed(q, self._rows[:, :, first_seen:stop], self._window)
        else:
            part = self._attention.causal(q, lambda run: (keys[:, run], values[:, run]), stop)
        return flatten_heads(part, q.dtype)

    def history(self, stop: int) -> list[Tensor]:
        return list(self._rows.flatten(0, 1)[:, :stop])


class Ring:
    """The keys and values of the newest positions. Position p is in row p % capacity."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows

    @property
    def capacity(self) -> int:
        return self.rows.shape[2]

    def extend(self, k: Tensor, v: Tensor, first: int, start: int, *before: Tensor) -> Tensor:
        """Store new rows at `start`, and return `before` followed by all rows from position `first` on."""
        new_rows = self.as_stored(k, v)
        gathered = torch.cat([*before, *self.span(first, start), new_rows], dim=2)
        self.store(new_rows, start)
        return gathered

    def as_stored(self, k: Tensor, v: Tensor) -> Tensor:
        """New rows in the ring's layout and dtype. Queries read them so, or chunking would change what they see."""
        return torch.stack([k, v]).transpose(1, 2).to(self.rows.dtype)

    def store(self, new_rows: Tensor, start: int) -> None:
        """Write rows at positions `start` on. Of more than the ring holds, only the last are kept."""
        stop = start + new_rows.shape[2]
        kept = new_rows[:, :, -self.capacity :]
        destinations = self.span(stop - kept.shape[2], stop)
        sources = kept.split([destination.shape[2] for destination in destinations], dim=2)
        for destination, source in zip(destinations, sources, strict=True):
            destination.copy_(source)

    def span(self, start: int, stop: int) -> list[Tensor]:
        """The views that hold these positions, in order. There are two if the positions wrap around."""
        first_row = start % self.capacity
        stop_row = first_row + (stop - start)
        views = [self.rows[:, :, first_row:stop_row]]
        if stop_row > self.capacity:
            views.append(self.rows[:, :, : stop_row - self.capacity])
        return views


class SlidingLayer:
    def __init__(self, rows: Tensor, attention: Attention, window: int) -> None:
        self._ring = Ring(rows)
        self._attention = attention
        self._window = window
        self.keys = Keys(rows, window)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        first_seen = max(0, start - self._window + 1)
        recent = self._ring.extend(k, v, first_seen, start)
        part = self._attention.windowed(group_heads(q, k.shape[1]), recent, self._window)
        return flatten_heads(part, q.dtype)

    def history(self, stop: int) -> list[Tensor]:
        return []


class PackedLayer:
    """The query at t reads the key at s from a record if SINK <= s <= t - TAIL, however tokens were batched.

    A tile is sealed by the first query that reads it. Its newest token is then 897 behind, and so never a draft, and
    its exact rows are all still in the ring. After a rollback that query seals it again, so nothing needs undoing.
    """

    def __init__(self, rows: Tensor, records: Tensor, rotation: Tensor, attention: Attention, codec: Codec) -> None:
        self._sink = rows[:, :, :SINK]
        self._ring = Ring(rows[:, :, SINK:])
        self._records = records  # [kv heads, tiles, bytes], from position SINK on
        self._rotation = rotation  # Records hold vectors times this Hadamard matrix, which is its own inverse.
        self._attention = attention
        self._codec = codec
        self.keys = Keys(rows, TAIL, SINK, records, codec)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        rows = len(q)
        stop = start + rows
        q = group_heads(q, k.shape[1])

        tail_start = max(0, start - TAIL)
        sink_before_tail = self._sink[:, :, : min(tail_start, SINK)]
        exact = self._ring.extend(k, v, tail_start, start, sink_before_tail)
        if start < SINK:
            self._sink[:, :, start:stop] = exact[:, :, start:SINK]
        out, lse = self._attention.windowed(q, exact, TAIL, SINK)

        packed_keys = stop - TAIL - SINK  # how many keys the last query reads from records
        if packed_keys > 0:
            self._seal(due_tiles(start, stop), exact, first_position=stop - exact.shape[2])
            del exact
            late = slice(max(0, rows - packed_keys), None)  # the queries that reach any record
            self._merge_records(q[:, :, late], packed_keys, out[:, :, late], lse[:, :, late])
        return flatten_heads((out, lse), q.dtype)

    def seal_ahead(self, start: int, stop: int) -> None:
        """Seal what `attend` would seal for a few positions, before they are written."""
        if tiles := due_tiles(start, stop):
            tail = torch.cat(self._ring.span(start - TAIL, start), dim=2)
            self._seal(tiles, tail, first_position=start - TAIL)

    def history(self, stop: int) -> list[Tensor]:
        return list(self._records[:, : _tiles_read(stop)])

    def _merge_records(self, q: Tensor, packed_keys: int, out: Tensor, lse: Tensor) -> None:
        """Attend to the records, and merge the result into `out`, which is the attention to the exact rows."""
        rotated = (q.float() @ self._rotation).to(q.dtype)
        packed_out, packed_lse = self._attention.packed(rotated, self._records, packed_keys, self._codec)
        merged, _ = merge_parts((out, lse), (packed_out.float() @ self._rotation, packed_lse))
        out.copy_(merged)

    def _seal(self, tiles: range, rows: Tensor, first_position: int) -> None:
        """Write these tiles' records from exact rows, the first of which stands for `first_position`."""
        if not tiles:
            return
        first_row = SINK + tiles.start * TILE - first_position
        due = rows[:, :, first_row : first_row + len(tiles) * TILE]
        keys, values = due.float() @ self._rotation
        self._codec.seal(keys, values, self._records[:, tiles.start : tiles.stop])


LayerCache = FullLayer | SlidingLayer | PackedLayer
Seal = Callable[[Tensor, Tensor, int, Codec, range], Launch]  # the signature of `GpuKernels.seal`


@dataclass(frozen=True)
class Cache:
    layers: list[LayerCache]
    drafter_rings: list[Ring]
    rings: Tensor  # The bytes of all that later tokens overwrite. A checkpoint is a copy of them.
    shortest_ring: int
    seal_together: Callable[[range], Launch] | None  # a kernel that seals some tiles of every packed layer

    def seal_ahead(self, start: int, stop: int) -> None:
        """Seal what the layers would seal as they attend at a few positions, before those are written."""
        tiles = due_tiles(start, stop)
        if not tiles:
            return
        if self.seal_together:
            launch = self.seal_together(tiles)
            launch()
            return
        for layer in self.layers:
            if isinstance(layer, PackedLayer):
                layer.seal_ahead(start, stop)

    def history(self, stop: int) -> list[Tensor]:
        """Contiguous views of what the first `stop` positions have left outside the rings."""
        return [view for layer in self.layers for view in layer.history(stop)]

    def can_resume(self, position: int, reach: int) -> bool:
        """Whether the rings hold what `position` needs, after writes up to `reach`."""
        return position == 0 or reach <= max(position + SLACK, self.shortest_ring)


class _Arena:
    """Hands out consecutive pieces of some bytes."""

    def __init__(self, memory: Tensor) -> None:
        self._unused = memory

    def take(self, nbytes: int, dtype: torch.dtype) -> Tensor:
        piece = self._unused[:nbytes]
        self._unused = self._unused[nbytes:]
        return piece.view(dtype)


@dataclass(frozen=True)
class CacheLayout:
    """The kind and the size of each layer's cache. All the rings lie first, so that a checkpoint is one copy."""

    config: TextConfig
    context: int
    dtype: torch.dtype  # of exact rows
    codec: Codec | None
    drafter: DrafterConfig | None = None

    @property
    def packs(self) -> bool:
        """Whether any layer is packed. None is if the context is so short that every key is read exactly."""
        return any(self._tiles(layer) for layer in self.config.layers)

    @property
    def ring_bytes(self) -> int:
        layers = sum(self._row_bytes(layer) for layer in self.config.layers if self._ring_rows(layer))
        return layers + self.drafter_bytes

    @property
    def drafter_rows(self) -> int:
        """The capacity of the drafter's rings. The fused drafter writes its block even past the context's end."""
        if not self.drafter:
            return 0
        return min(self.drafter.window + SLACK, self.context + self.drafter.block)

    @property
    def drafter_bytes(self) -> int:
        if not self.drafter:
            return 0
        return self.drafter.layers * self._kv_values(self.drafter, self.drafter_rows) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        layers = sum(self._row_bytes(layer) + self._record_bytes(layer) for layer in self.config.layers)
        return layers + self.drafter_bytes + self._rotation_bytes

    def attend_bytes(self, rows: int, dtype: torch.dtype, workspace_bytes: int) -> int:
        """The most that any layer's `attend` allocates for `rows` rows of activations in `dtype`.

        The products before and after it take `workspace_bytes` while the queries are alive, but not the keys.
        """
        config = self.config
        keys = self._most_keys_at_once(rows)
        query_values = rows * config.heads * config.head_size
        kv_values = self._kv_values(config, keys)
        queries = queries_bytes(query_values, dtype)
        run = run_bytes(kv_values, dtype)
        if self.packs:
            # The queries are rotated, and their outputs come back in `dtype` and are rotated back in float32.
            queries += query_values * (2 * dtype.itemsize + FLOAT32_BYTES)
            expanding = run + kv_values * EXPANDING_BYTES_PER_VALUE
            sealed_key_values = (rows + TILE) * config.kv_heads * config.head_size
            run = max(expanding, SEALING_COPIES * sealed_key_values * FLOAT32_BYTES)
        return queries + max(mask_bytes(rows, keys, dtype) + run, workspace_bytes)

    def widened_ring_bytes(self, rows: int) -> int:
        """The memory of the larger ring that a GPU attends in when a chunk is longer than a ring's slack."""
        windows = [layer.window for layer in self.config.layers if layer.window]
        longest_window = max([SINK + TAIL, *windows])
        return self._kv_values(self.config, longest_window + rows) * self.dtype.itemsize

    def allocate(self, device: torch.device | str, attention: Attention, seal: Seal | None = None) -> Cache:
        # It is zeroed because a system hands out its pages only when they are touched, which might be an hour too late.
        memory = torch.zeros(self.nbytes, dtype=torch.uint8, device=device)
        ring_memory = memory[: self.ring_bytes]
        rings = _Arena(ring_memory)
        history = _Arena(memory[self.ring_bytes :])

        packed_layers, seal_together = self._allocate_packed(rings, history, attention, seal)
        layers: list[LayerCache] = []
        for layer in self.config.layers:
            if self._tiles(layer):
                layers.append(packed_layers.pop(0))
            elif layer.window and self._ring_rows(layer):
                layers.append(SlidingLayer(self._take_rows(rings, layer), attention, layer.window))
            else:
                layers.append(FullLayer(self._take_rows(history, layer), attention, layer.window))

        capacities = [self.drafter_rows, *map(self._ring_rows, self.config.layers)]
        shortest_ring = min(capacity or self.context for capacity in capacities)
        return Cache(layers, self._allocate_drafter(rings), ring_memory, shortest_ring, seal_together)

    def _allocate_packed(
        self, rings: _Arena, history: _Arena, attention: Attention, seal: Seal | None
    ) -> tuple[list[PackedLayer], Callable[[range], Launch] | None]:
        """The packed layers, and what seals them all. They lie side by side, so that one kernel can."""
        config = self.config
        packed = [layer for layer in config.layers if self._tiles(layer)]
        if not (self.codec and packed):
            return [], None
        rotation = history.take(self._rotation_bytes, torch.float32).view(config.head_size, config.head_size)
        rotation.copy_(hadamard(config.head_size, rotation.device))
        rows = rings.take(sum(map(self._row_bytes, packed)), self.dtype)
        rows = rows.view(len(packed), 2, config.kv_heads, -1, config.head_size)
        records = history.take(sum(map(self._record_bytes, packed)), torch.uint8)
        records = records.view(len(packed), config.kv_heads, -1, self.codec.record_bytes)
        layers = [PackedLayer(rows[n], records[n], rotation, attention, self.codec) for n in range(len(packed))]
        seal_together = partial(seal, rows, records, SINK, self.codec) if seal else None
        return layers, seal_together

    def _allocate_drafter(self, rings: _Arena) -> list[Ring]:
        drafter = self.drafter
        if not drafter:
            return []
        rows = rings.take(self.drafter_bytes, self.dtype)
        rows = rows.view(drafter.layers, 2, drafter.kv_heads, self.drafter_rows, drafter.head_size)
        return [Ring(layer_rows) for layer_rows in rows]

    def _take_rows(self, arena: _Arena, layer: Layer) -> Tensor:
        rows = arena.take(self._row_bytes(layer), self.dtype)
        return rows.view(2, self.config.kv_heads, -1, self.config.head_size)

    def _most_keys_at_once(self, rows: int) -> int:
        """The most keys that any layer hands to an attention kernel, for `rows` queries."""
        counts = [layer.window + rows if layer.window else run_keys(rows) for layer in self.config.layers]
        if self.packs:
            counts.append(SINK + TAIL + rows)
        return min(self.context, max(counts))

    def _tiles(self, layer: Layer) -> int:
        """How many records each of a layer's heads has. It is 0 for a layer that is not packed."""
        if layer.window or not self.codec:
            return 0
        return _tiles_read(self.context)

    def _ring_rows(self, layer: Layer) -> int:
        """The capacity of a layer's ring. It is 0 for a layer that keeps every position."""
        if self._tiles(layer):
            return TAIL + SLACK
        if layer.window and layer.window + SLACK < self.context:
            return layer.window + SLACK
        return 0

    def _row_bytes(self, layer: Layer) -> int:
        """The memory of a layer's exact rows."""
        rows = self._ring_rows(layer) or self.context
        if self._tiles(layer):
            rows += SINK
        return self._kv_values(self.config, rows) * self.dtype.itemsize

    def _record_bytes(self, layer: Layer) -> int:
        if not self.codec:
            return 0
        return self.config.kv_heads * self._tiles(layer) * self.codec.record_bytes

    @property
    def _rotation_bytes(self) -> int:
        return self.config.head_size**2 * FLOAT32_BYTES if self.packs else 0

    @staticmethod
    def _kv_values(config: TextConfig | DrafterConfig, rows: int) -> int:
        """How many numbers the keys and values of `rows` positions have in one layer."""
        return 2 * config.kv_heads * rows * config.head_size
