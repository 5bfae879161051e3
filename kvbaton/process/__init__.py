"""A cluster's processes: launching the daemon, detaching it, and the actors of the head and the front ends."""
