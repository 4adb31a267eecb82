"""What failwell does about an event: settle, finish, reap, resume, cancel, loop."""
