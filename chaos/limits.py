"""Where a promise cannot hold. Each limit needs the very fault that explains the violation."""

LIMITS = {}


def limit_of(history, violation):
    return next((name for name, explains in LIMITS.items() if explains(history, violation)), None)
