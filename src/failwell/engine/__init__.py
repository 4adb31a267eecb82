"""What failwell does for a run: send, finish, resume, cancel."""
