"""Seeded training programs and faults, for the two properties that a verdict must have."""
