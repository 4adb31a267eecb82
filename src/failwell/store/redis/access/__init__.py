"""Which keys a namespace has, on which node, and whether this user may use them."""
