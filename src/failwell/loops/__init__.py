"""``each``: loops in which one bad item costs one item."""
