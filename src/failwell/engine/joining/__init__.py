"""What keeps a chord's join true when a process, a server or a result goes away."""
