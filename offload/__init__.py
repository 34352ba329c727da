"""Bytes and their ordering: where blocks of weights live and how they reach the device. Knows no model."""
