"""Small apps that a few tests each need, beside the general one in ``lab``."""
