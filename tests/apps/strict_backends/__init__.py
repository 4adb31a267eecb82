"""Result backends that are particular about what they store, and tasks that try them."""
