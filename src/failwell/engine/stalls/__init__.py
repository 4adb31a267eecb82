"""Runs whose steps wait in vain: telling that, and ending them."""
