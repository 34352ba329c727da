"""The key-value cache, allocated once. Callers give positions, so taking tokens back is only a matter of where they
write next, provided that the rings still hold what that position needs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from glimmer_local.model.attention import Attention, flat, grouped, joined
from glimmer_local.model.config import DrafterConfig, Layer, TextConfig
from quantized.kernels.fused import Keys, Launch
from quantized.kvarn import TILE, Codec, hadamard

SINK, TAIL = 128, 1024  # a packed layer reads the first and the newest tokens exactly
SLACK = 128  # a ring keeps this many rows more than a query reads, so that as many tokens can be taken back


def _tiles_read(positions: int) -> int:
    return max(0, -(-(positions - TAIL - SINK) // TILE))


def due_tiles(start: int, stop: int) -> range:
    """The tiles that the queries at these positions are the first to read."""
    return range(_tiles_read(start), _tiles_read(stop))


class FullLayer:
    def __init__(self, rows: Tensor, attention: Attention, window: int | None) -> None:
        self._rows = rows  # [2 (keys, values), kv heads, context, size]
        self._attention, self._window = attention, window
        self.keys = Keys(rows, window or rows.shape[2])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        """Store k and v [rows, kv heads, size] at positions `start` on, and attend up to each of them."""
        stop, q = start + len(q), grouped(q, k.shape[1])
        keys, values = self._rows[:, :, :stop]
        keys[:, start:], values[:, start:] = k.transpose(0, 1), v.transpose(0, 1)
        if self._window:
            recent = self._rows[:, :, max(0, start - self._window + 1) : stop]
            return flat(self._attention.windowed(q, recent, self._window), q.dtype)
        return flat(self._attention.causal(q, lambda span: (keys[:, span], values[:, span]), stop), q.dtype)

    def history(self, stop: int) -> list[Tensor]:
        return list(self._rows.flatten(0, 1)[:, :stop])


class Ring:
    def __init__(self, rows: Tensor) -> None:
        self.rows = rows  # position p is row p % capacity

    def extend(self, k: Tensor, v: Tensor, first: int, start: int, *before: Tensor) -> Tensor:
        """Store new rows at `start`, and return `before` followed by all rows from position `first` on."""
        new = self.rounded(k, v)
        rows = torch.cat([*before, *self.span(first, start), new], dim=2)
        self.store(new, start)
        return rows

    def rounded(self, k: Tensor, v: Tensor) -> Tensor:
        """As they will be stored, so that chunking does not change what a query sees."""
        return torch.stack([k, v]).transpose(1, 2).to(self.rows.dtype)

    def store(self, new: Tensor, start: int) -> None:
        kept, stop = new[:, :, -self.rows.shape[2] :], start + new.shape[2]
        pieces = self.span(stop - kept.shape[2], stop)
        for piece, source in zip(pieces, kept.split([piece.shape[2] for piece in pieces], dim=2), strict=True):
            piece.copy_(source)

    def span(self, start: int, stop: int) -> list[Tensor]:
        """The one or two stretches that hold these positions, in order."""
        capacity = self.rows.shape[2]
        first = start % capacity
        overhang = first + stop - start - capacity
        stretch = self.rows[:, :, first : first + stop - start]
        return [stretch, self.rows[:, :, :overhang]] if overhang > 0 else [stretch]


class SlidingLayer:
    def __init__(self, rows: Tensor, attention: Attention, window: int) -> None:
        self._ring, self._attention, self._window = Ring(rows), attention, window
        self.keys = Keys(rows, window)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        recent = self._ring.extend(k, v, max(0, start - self._window + 1), start)
        return flat(self._attention.windowed(grouped(q, k.shape[1]), recent, self._window), q.dtype)

    def history(self, stop: int) -> list[Tensor]:
        return []


class PackedLayer:
    """The query at t reads the key at s from a record if SINK <= s <= t - TAIL, however tokens were batched.

    A tile is sealed by the first query that reads it. Its newest token is then 897 behind, and so never a draft, and
    its exact rows are all still in the ring. After a rollback that query seals it again, so nothing needs undoing.
    """

    def __init__(self, rows: Tensor, records: Tensor, rotation: Tensor, attention: Attention, codec: Codec) -> None:
        self._sink, self._ring = rows[:, :, :SINK], Ring(rows[:, :, SINK:])
        self._records, self._rotation = records, rotation  # records [kv heads, tiles, bytes], from position SINK on
        self._attention, self._codec = attention, codec
        self.keys = Keys(rows, TAIL, SINK, records, codec)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, start: int) -> Tensor:
        stop, first, q = start + len(q), max(0, start - TAIL), grouped(q, k.shape[1])
        exact = self._ring.extend(k, v, first, start, self._sink[:, :, : min(first, SINK)])
        if start < SINK:
            self._sink[:, :, start:stop] = exact[:, :, start:SINK]
        packed = stop - TAIL - SINK  # how many keys the last query reads from records
        part = self._attention.windowed(q, exact, TAIL, SINK)
        if packed <= 0:
            return flat(part, q.dtype)
        self._seal(start, stop, exact, stop - exact.shape[2])
        del exact
        late = slice(max(0, len(k) - packed), None)  # the queries that reach any record
        rotated = (q[:, :, late].float() @ self._rotation).to(q.dtype)
        out, total = self._attention.packed(rotated, self._records, packed, self._codec)
        near = part[0][:, :, late], part[1][:, :, late]
        near[0].copy_(joined(near, (out.float() @ self._rotation, total))[0])
        return flat(part, q.dtype)

    def seal_ahead(self, start: int, stop: int) -> None:
        """What `attend` would seal for a few positions, before they are written."""
        if due_tiles(start, stop):
            self._seal(start, stop, torch.cat(self._ring.span(start - TAIL, start), dim=2), start - TAIL)

    def _seal(self, start: int, stop: int, rows: Tensor, first_position: int) -> None:
        if tiles := due_tiles(start, stop):
            due = rows[:, :, SINK + tiles.start * TILE - first_position :][:, :, : len(tiles) * TILE]
            keys, values = due.float() @ self._rotation
            self._codec.seal(keys, values, self._records[:, tiles.start : tiles.stop])

    def history(self, stop: int) -> list[Tensor]:
        return list(self._records[:, : _tiles_read(stop)])


LayerCache = FullLayer | SlidingLayer | PackedLayer
Seal = Callable[[Tensor, Tensor, int, Codec, range], Launch]  # as `GpuKernels.seal`


@dataclass(frozen=True)
class Cache:
    layers: list[LayerCache]
    drafter_rings: list[Ring]
    rings: Tensor  # the bytes of all that later tokens overwrite. A checkpoint is a copy of them.
    shortest_ring: int
    seal_together: Callable[[range], Launch] | None  # for some tiles of every packed layer

    def seal_ahead(self, start: int, stop: int) -> None:
        """What the layers would seal as they attend at a few positions, before those are written."""
        if not (tiles := due_tiles(start, stop)):
            return
        if self.seal_together:
            self.seal_together(tiles)()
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


@dataclass(frozen=True)
class CacheLayout:
    config: TextConfig
    context: int
    dtype: torch.dtype  # of exact rows
    codec: Codec | None
    drafter: DrafterConfig | None = None

    @property
    def packs(self) -> bool:
        return any(self._tiles(layer) for layer in self.config.layers)

    @property
    def ring_bytes(self) -> int:
        return self.drafter_bytes + sum(
            self._row_bytes(layer) for layer in self.config.layers if self._ring_rows(layer)
        )

    @property
    def drafter_rows(self) -> int:
        """The fused drafter writes its block after the last token, even at the context's end."""
        return min(self.drafter.window + SLACK, self.context + self.drafter.block) if self.drafter else 0

    @property
    def drafter_bytes(self) -> int:
        d = self.drafter
        return d.layers * 2 * d.kv_heads * self.drafter_rows * d.head_size * self.dtype.itemsize if d else 0

    @property
    def nbytes(self) -> int:
        layers = sum(self._row_bytes(layer) + self._record_bytes(layer) for layer in self.config.layers)
        return layers + self.drafter_bytes + self.packs * 4 * self.config.head_size**2

    def allocate(self, device: torch.device | str, attention: Attention, seal: Seal | None = None) -> Cache:
        c = self.config
        # Zeroed, because a system hands out its pages only when they are touched, which might be an hour too late.
        memory = torch.zeros(self.nbytes, dtype=torch.uint8, device=device)
        used = {True: 0, False: self.ring_bytes}  # the rings come first

        def take(nbytes: int, ring: bool = False) -> Tensor:
            used[ring] += nbytes
            return memory[used[ring] - nbytes : used[ring]]

        rotation = take(self.packs * 4 * c.head_size**2).view(torch.float32).view(-1, c.head_size)
        if self.packs:
            rotation.copy_(hadamard(c.head_size, device))
        # The packed layers lie side by side, so that one kernel can seal them all.
        packed = [layer for layer in c.layers if self._tiles(layer)]
        packed_layers: list[PackedLayer] = []
        seal_together = None
        if self.codec and packed:
            rows = take(sum(map(self._row_bytes, packed)), ring=True).view(self.dtype)
            rows = rows.view(len(packed), 2, c.kv_heads, -1, c.head_size)
            records = take(sum(map(self._record_bytes, packed)))
            records = records.view(len(packed), c.kv_heads, -1, self.codec.record_bytes)
            packed_layers += (
                PackedLayer(*own, rotation, attention, self.codec) for own in zip(rows, records, strict=True)
            )
            seal_together = partial(seal, rows, records, SINK, self.codec) if seal else None
        layers: list[LayerCache] = []
        for layer in c.layers:
            if self._tiles(layer):
                layers.append(packed_layers.pop(0))
                continue
            is_ring = self._ring_rows(layer) > 0
            rows = take(self._row_bytes(layer), is_ring).view(self.dtype).view(2, c.kv_heads, -1, c.head_size)
            if is_ring and layer.window:
                layers.append(SlidingLayer(rows, attention, layer.window))
            else:
                layers.append(FullLayer(rows, attention, layer.window))
        drafter_rings = []
        if d := self.drafter:
            shape = d.layers, 2, d.kv_heads, self.drafter_rows, d.head_size
            drafter_rings = list(map(Ring, take(self.drafter_bytes, ring=True).view(self.dtype).view(shape)))
        shortest = min(rows or self.context for rows in (self.drafter_rows, *map(self._ring_rows, c.layers)))
        return Cache(layers, drafter_rings, memory[: self.ring_bytes], shortest, seal_together)

    def _tiles(self, layer: Layer) -> int:
        return _tiles_read(self.context) if self.codec and not layer.window else 0

    def _ring_rows(self, layer: Layer) -> int:
        """0 for a layer that keeps every position."""
        if self._tiles(layer):
            return TAIL + SLACK
        return layer.window + SLACK if layer.window and layer.window + SLACK < self.context else 0

    def _row_bytes(self, layer: Layer) -> int:
        rows = (self._ring_rows(layer) or self.context) + SINK * bool(self._tiles(layer))
        return 2 * self.config.kv_heads * rows * self.config.head_size * self.dtype.itemsize

    def _record_bytes(self, layer: Layer) -> int:
        return self.config.kv_heads * self._tiles(layer) * self.codec.record_bytes if self.codec else 0
