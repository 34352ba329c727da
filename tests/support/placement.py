import dataclasses

from glimmer_local.engine import planning


def force_streaming(monkeypatch, blocks, slots=2, segment_rows=None):
    """A small model's blocks are too small for a budget to pick them, so alter the plan instead."""
    plan = planning.plan

    def forced(*arguments):
        found = plan(*arguments)
        pace = dataclasses.replace(found.pace, segment_rows=segment_rows or found.pace.segment_rows)
        return dataclasses.replace(found, streamed=tuple(blocks), slots=slots, pace=pace)

    monkeypatch.setattr(planning, "plan", forced)
