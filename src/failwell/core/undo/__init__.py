"""The rules of a roll-back: what is undone, in which order, and what stands in its way."""
